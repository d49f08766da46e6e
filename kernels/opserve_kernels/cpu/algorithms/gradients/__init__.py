"""This package has the gradients that are mostly made of forward passes."""
