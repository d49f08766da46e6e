"""A host is a server that runs the application: uvicorn or Ray Serve."""
