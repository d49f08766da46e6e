"""Requests on the network: the only code that imports httpx."""
