"""This package has a file for each statistic, under the statistic's name. Each has `solve`, as a `Solver` does."""
