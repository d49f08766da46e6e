"""Each algorithm is a function that gives a problem's schedule and its cost, or None if it does not apply."""
