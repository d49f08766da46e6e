"""This package runs the operators that follow indices."""
