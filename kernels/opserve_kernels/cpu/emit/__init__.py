"""The kernels, written in the language of `jit`. A function here runs once, to emit the code that then runs."""
