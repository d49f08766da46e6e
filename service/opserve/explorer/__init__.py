"""This package serves the pages for people, `/` and `/docs`, and their assets under `/assets/`."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

_PAGES = {"explorer.html": "/", "docs.html": "/docs"}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The browser itself then refuses inline script, and anything from another origin.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _sender(file: Path, path: str) -> Callable[[Request], Awaitable[Response]]:
    content = file.read_bytes()

    async def send(request: Request) -> Response:
        if path == "/docs" and (request.scope.get("raw_path") or b"").endswith(b"/"):
            # The page's links are relative, so they need the path without a slash. This is too, to keep a prefix.
            return RedirectResponse("../docs")
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return send


def add_pages(app: FastAPI) -> None:
    for file in Path(__file__).with_name("assets").iterdir():
        if file.suffix in _MEDIA_TYPES:
            path = _PAGES.get(file.name, f"/assets/{file.name}")
            app.add_api_route(path, _sender(file, path), include_in_schema=False)
