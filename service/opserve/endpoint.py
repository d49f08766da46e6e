"""What a face is: something that reads a body as a call, and writes the results as a reply."""

from abc import ABC, abstractmethod

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .engine import Engine, Parse
from .exchange import SCOPE_KEY, Exchange


class Endpoint(ABC):
    """A bare ASGI app: FastAPI's own parsing would copy the body, and echo it in a refusal."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @abstractmethod
    def parser(self, exchange: Exchange) -> Parse:
        """How to read this request's body. It may refuse by the headers alone, before any of the body is read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = self._route  # as FastAPI's own routes do
        exchange: Exchange = scope[SCOPE_KEY]
        await self.engine.serve(exchange, self.parser(exchange))

    def add_to(self, app: FastAPI, path: str) -> None:
        self._route = Route(path, self, methods=["POST"], include_in_schema=False)
        app.router.routes.append(self._route)
