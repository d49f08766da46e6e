"""A file for each statistic, under the name that its definition gives. Each has `solve`, as a `Solver` does."""
