"""This package is the compiled CPU back end.

`choose.py` picks one of the `algorithms`, which is given one of the `statistics`.
"""
