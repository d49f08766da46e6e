"""The kernel that pools one axis after another, so that a window's cost does not grow with its area."""
