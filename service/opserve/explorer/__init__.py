"""The pages for people: `/`, `/docs` and their assets under `/assets/`."""

from fastapi import FastAPI
from fastapi.responses import HTMLResponse

_PAGE = '<!doctype html><title>opserve</title><p>The API is described in <a href="openapi.json">openapi.json</a>.'


def add_pages(app: FastAPI) -> None:
    async def page() -> HTMLResponse:
        return HTMLResponse(_PAGE)

    for path in ("/", "/docs"):
        app.add_api_route(path, page, include_in_schema=False)
