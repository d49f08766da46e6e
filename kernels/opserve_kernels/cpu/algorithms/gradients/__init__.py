"""Gradients that are mostly made of forward passes."""
