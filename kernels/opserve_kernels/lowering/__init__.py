"""Problems rewritten as simpler ones, for any back end."""
