"""A stencil pools small windows at stride 1 in one loop, which reads the source in place and writes the results."""
