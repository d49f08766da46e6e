"""These tests check that `create_app` gives an ordinary FastAPI app, which a program can extend or mount."""

import asyncio
import re
import subprocess
import sys
from urllib.parse import urljoin

import httpx
import numpy as np
import pytest
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.testclient import TestClient
from pydantic import BaseModel

import opserve
from harness.calls import MSGPACK, SMALL, assert_refused, assert_small_answer, pack, results, sample, to_wire

REQUEST = to_wire(SMALL, "lists")


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setenv("OPSERVE_CPU_BACKEND", "numpy")
    return opserve.create_app()


def test_importing_the_package_leaves_fastapi_alone():
    check = "import opserve, sys; assert not {'fastapi', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_every_route_passes_added_middleware(app):
    @app.middleware("http")
    async def deny(request, call_next):
        return Response(status_code=401)

    calls = [(method, route.path) for route in app.routes for method in route.methods]
    assert ("POST", "/maxpool2d") in calls
    with TestClient(app) as client:
        assert {client.request(method, path, json=REQUEST).status_code for method, path in calls} == {401}


def test_a_final_slash_does_not_pass_a_check_of_the_path(app):
    @app.middleware("http")
    async def deny_one(request, call_next):
        return Response(status_code=403) if request.url.path == "/maxpool2d" else await call_next(request)

    with TestClient(app) as client:
        paths = ("/maxpool2d", "/maxpool2d/", "/maxpool2d//", "/minpool2d/")
        assert [client.post(path, json=REQUEST).status_code for path in paths] == [403, 403, 403, 200]


def test_middleware_sees_bodies_routes_replies_and_refusals(app):
    @app.middleware("http")
    async def audit(request: Request, call_next):
        body = await request.body()
        response = await call_next(request)
        response.headers["audit"] = f"{request.scope['route'].path} {len(body)} {response.status_code}"
        return response

    app.add_middleware(GZipMiddleware, compresslevel=1)
    x = sample((1, 1024, 1024))
    with TestClient(app, headers={"content-type": MSGPACK}) as client:
        for size, status in ((0, 422), (1, 200)):
            body = pack({"input": x, "kernel_size": size})
            response = client.post("/maxpool2d", content=body)
            assert response.headers["audit"] == f"/maxpool2d {len(body)} {status}"
    assert response.headers["content-encoding"] == "gzip"
    np.testing.assert_array_equal(results(response)["output"], x)


def test_a_hang_up_is_no_error_to_middleware(app):
    statuses = []

    @app.middleware("http")
    async def note(request, call_next):
        response = await call_next(request)
        statuses.append(response.status_code)
        return response

    async def hang_up():
        return {"type": "http.disconnect"}

    async def discard(message):
        pass

    async def call():
        scope = {"type": "http", "method": "POST", "path": "/maxpool2d", "headers": [(b"content-length", b"99")]}
        async with app.router.lifespan_context(app):
            await app(scope, hang_up, discard)

    asyncio.run(call())
    assert statuses == [499]


def test_added_routes_work_as_in_any_app(app):
    class Note(BaseModel):
        text: str

    app.openapi()

    @app.post("/notes/")
    def add_note(note: Note) -> Note:
        if note.text == "bug":
            raise ZeroDivisionError
        if not note.text:
            raise HTTPException(409, "empty")
        return note

    with TestClient(app) as client:
        assert client.post("/notes/", json={"text": "a"}).json() == {"text": "a"}
        assert client.post("/notes/", json={"text": ""}).json() == {"detail": "empty"}
        assert client.post("/notes/", json={}).status_code == 422
        with pytest.raises(ZeroDivisionError):
            client.post("/notes/", json={"text": "bug"})
        document = client.get("/openapi.json").json()
    assert {"/notes/", "/maxpool2d"} <= document["paths"].keys()
    assert {"Note", "Tensor"} <= document["components"]["schemas"].keys()


def test_the_lifespan_may_run_again(app):
    for _ in range(2):
        with TestClient(app) as client:
            assert client.get("/health").status_code == 200
            assert client.post("/maxpool2d", json=to_wire(SMALL | {"input": sample((9, 99, 99))}, "base64")).is_success


def test_mounted_under_a_prefix(monkeypatch):
    monkeypatch.setenv("OPSERVE_CPU_BACKEND", "numpy")
    monkeypatch.setenv("OPSERVE_API_KEY", "k")
    outer, app = FastAPI(), opserve.create_app()
    outer.mount("/api/ops", app)
    key = {"authorization": "Bearer k"}

    async def use():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://outer") as client:
            # The outer app gives it no lifespan, so these first requests start it.
            first = [client.post("/api/ops/maxpool2d", json=REQUEST, headers=key) for _ in range(4)]
            for response in await asyncio.gather(*first):
                assert_small_answer(response)
            assert_refused(await client.post("/api/ops/maxpool2d", json=REQUEST), 401, "unauthorized")
            assert_refused(await client.post("/api/ops/maxpol2d", headers=key), 404, "not_found", "'/maxpool2d'?")
            assert (await client.get("/api/ops/health/")).status_code == 200
            assert (await client.get("/api/ops/openapi.json")).json()["servers"][0] == {"url": "/api/ops"}
            for path in ("/api/ops", "/api/ops/docs", "/api/ops/docs/"):
                page = await client.get(path, follow_redirects=True)
                links = [urljoin(str(page.url), link) for link in re.findall(r'(?:src|href)="([^"#]+)"', page.text)]
                assert len(links) > 3 and all(link.startswith("http://outer/api/ops/") for link in links)
                assert {(await client.get(link, headers=key)).status_code for link in links} == {200}
        async with app.router.lifespan_context(app):
            pass  # This ends its threads.

    asyncio.run(use())


def test_a_mounted_app_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setenv("OPSERVE_DEFAULT_DEVICE", "cuda:99")
    outer = FastAPI()
    outer.mount("/ops", opserve.create_app())
    assert_refused(TestClient(outer).get("/ops/health"), 503, "unavailable", "--default-device")
