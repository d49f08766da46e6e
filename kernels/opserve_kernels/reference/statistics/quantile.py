"""The reference computes a quantile as it does a median."""

from .median import solve

__all__ = ["solve"]
