"""This package is the sweep, which merges a window's rows into one, and then merges along that."""
