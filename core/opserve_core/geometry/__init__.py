"""This package works out where windows lie on a tensor: its axes, strides, padding and footprints."""
