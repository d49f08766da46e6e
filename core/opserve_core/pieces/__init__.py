"""This package runs a graph that is too large to send or to hold, by cutting it into smaller graphs, called pieces.

`driver` is the entry point. It asks `splitters` for the geometry of the pieces and `sizing` for their size, reads and
writes them through `storage`, and has an executor run each: the kernels in this process, or a service.
"""
