"""Which kernels solve a problem, in what order, and with what scratch memory."""
