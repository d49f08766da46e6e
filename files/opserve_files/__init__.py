"""This package runs operators on arrays and images in files."""
