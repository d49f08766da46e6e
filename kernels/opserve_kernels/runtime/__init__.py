"""This package holds what every back end runs on: buffers, threads, locks, stop flags and the caches of kernels."""
