"""This package has the algorithms that first copy a unit's cells, with their padding, into dense rows."""
