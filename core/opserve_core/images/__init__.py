"""This package says what an image means to a graph. Files, xarray's arrays and a request's pictures all go through it.

An `Image` is an array with its axes' names, its holes, its packing and its alpha. `planning.plan_graph` turns a graph
over images into a graph over plain tensors, which any executor can run, and says where each result lies.
"""
