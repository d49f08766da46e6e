"""This module tells the service's own routes from any that a program adds, and refuses paths that have no route."""

from collections.abc import Iterable
from typing import NoReturn

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from opserve_core.errors import shown, suggestion

from ..errors import Refusal
from ..settings import flag
from .exchange import SCOPE_KEY
from .refusals import RefusalWithHeader


def path_in_app(scope: Scope) -> str:
    """Return a request's path as the router reads it, without the prefix under which the app is mounted."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path[len(prefix) :] if prefix and f"{path}/".startswith(f"{prefix}/") else path


class OwnRoutes:
    """These are the routes that the service itself defines."""

    def __init__(self, routes: Iterable[BaseRoute]) -> None:
        plain = [route for route in routes if isinstance(route, Route)]
        self._fixed = {route.path: route for route in plain if not route.param_convertors}
        self._with_parameters = [route for route in plain if route.param_convertors]

    def template_of(self, path: str) -> str | None:
        """Return the template of the route at a path, such as `/v2/models/{model}`. It holds no text of a caller's."""
        if path in self._fixed:
            return path
        return next((route.path for route in self._with_parameters if route.path_regex.match(path)), None)

    async def refuse_path(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request that no route matches."""
        if scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
            return
        hint = suggestion(path_in_app(scope), self._fixed)
        advice = hint if "?" in hint else "/docs lists them"
        raise Refusal("not_found", f"there is no route {shown(scope['path'])}; {advice}")


async def refuse_method(request: Request, error: Exception) -> NoReturn:
    """Refuse a request whose route does not take its method."""
    assert isinstance(error, HTTPException)
    allowed = (error.headers or {}).get("Allow", "GET")
    allowed = "GET, HEAD" if allowed == "GET" else allowed
    message = f"{shown(request.scope['path'])} takes {allowed}, not {request.scope[SCOPE_KEY].scope['method']}"
    if request.method == "OPTIONS" and "origin" in request.headers:
        message += f"; a page on another origin needs the server's {flag('cors_origin')}"
    raise RefusalWithHeader("method_not_allowed", message, b"allow", allowed.encode())


class DropFinalSlash:
    """This middleware lets the service's own paths end in a slash.

    It runs before all others, so that a slash cannot take a request past a check of its path.
    """

    def __init__(self, app: ASGIApp, routes: OwnRoutes) -> None:
        self.app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            given = path_in_app(scope)
            path = given.rstrip("/") or "/"
            if path != given and self._routes.template_of(path):
                scope["path"] = scope["path"].removesuffix(given) + path
        await self.app(scope, receive, send)
