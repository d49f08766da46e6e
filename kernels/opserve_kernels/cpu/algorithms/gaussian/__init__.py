"""This algorithm filters two axes of a Gaussian in one pass over memory. `kernel.py` draws it."""
