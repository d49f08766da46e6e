"""This package sends requests over the network. It is the only code that imports httpx."""
