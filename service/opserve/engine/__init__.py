"""Admission, placement and workers: a job and tensors go in, and tensors come out. Nothing here knows of HTTP."""
