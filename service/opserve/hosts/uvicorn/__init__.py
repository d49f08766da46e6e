"""`opserve serve`. All that depends on uvicorn's internals is in this folder."""
