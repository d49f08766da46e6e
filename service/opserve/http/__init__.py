"""The ASGI application: routes, bodies, replies and statuses."""
