"""Algorithms that first copy a unit's cells, with their padding, into dense rows."""
