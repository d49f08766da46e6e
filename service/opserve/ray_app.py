"""This module is the entry point for Ray Serve: `serve run opserve.ray_app:build replicas=2`."""

from .hosts.ray import build

__all__ = ["build"]
