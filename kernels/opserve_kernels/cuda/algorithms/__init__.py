"""Each algorithm is a function that gives a schedule with its cost, or None if it does not apply."""
