"""This package is the ASGI application, with its routes, bodies, replies and statuses."""
