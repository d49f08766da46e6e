"""This package describes arrays by their types and layouts, and checks the arrays that callers give."""
