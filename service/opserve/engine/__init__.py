"""The engine admits a job, chooses its device and runs it on a worker. It knows nothing of HTTP."""
