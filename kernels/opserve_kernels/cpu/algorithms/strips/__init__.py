"""This package has the general and the tile algorithm, which both walk a vector of outputs down the rows."""
