"""This package holds what the SDK, the kernels and the service share. None of its modules is public."""
