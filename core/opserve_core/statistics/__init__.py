"""A statistic is what pooling computes for each window: a maximum, a mean, a median and so on.

Each is a small frozen object that holds its parameters, and knows its result's type and how exact that result is. It
knows nothing of how it is computed. Each back end has a file of the statistic's `name` in its `statistics` folder.
"""
