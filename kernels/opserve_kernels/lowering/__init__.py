"""This package rewrites problems as simpler ones, for any back end."""
