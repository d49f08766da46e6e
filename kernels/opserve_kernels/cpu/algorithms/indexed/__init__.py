"""The operators that follow indices."""
