import asyncio
import contextlib

import pytest

from opserve_client import AsyncClient, Client
from tests.client.scripted import Blocking, scripted_server


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    monkeypatch.delenv("OPSERVE_URL", raising=False)
    monkeypatch.delenv("OPSERVE_API_KEY", raising=False)


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes clients of each kind in turn, and closes them."""
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def connect(*args, **options):
            if request.param == "sync":
                return stack.enter_context(Client(*args, **options))
            client = Blocking(AsyncClient(*args, **options), runner)
            stack.callback(client.aclose)
            return client

        yield connect


@pytest.fixture
def ops(connect, server_url):
    return connect(server_url)


@pytest.fixture
def fake():
    with scripted_server() as server:
        yield server
