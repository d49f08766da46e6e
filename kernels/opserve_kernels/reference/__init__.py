"""This package defines every operator readably, in NumPy. It takes any valid problem and compiles nothing."""
