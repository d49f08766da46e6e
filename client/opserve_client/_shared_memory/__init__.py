"""This package passes tensors to a service on this machine in shared memory."""
