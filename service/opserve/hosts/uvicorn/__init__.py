"""This package runs `opserve serve`. All that depends on uvicorn's internals is here."""
