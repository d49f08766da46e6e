"""Which kernels solve a problem, and how its tensors are cut among them."""
