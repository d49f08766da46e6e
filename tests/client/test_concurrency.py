"""One client, used from forked children and from many tasks."""

import asyncio
import os
import subprocess
import sys

import httpx
import numpy as np
import pytest

from opserve_client import AsyncClient
from tests.client.scripted import OUTPUT_BODY

FORKING = """
import asyncio, os, sys
import httpx, numpy as np
from opserve_client import AsyncClient, Client

ops = {client}

def is_own_answer(value):
    answer = ops.max_pool1d(np.full((1, 8), value), 2)
    return ((loop.run_until_complete(answer) if asyncio.iscoroutine(answer) else answer) == value).all()

loop = asyncio.new_event_loop()
assert is_own_answer(0)
for child in (1, 2):
    if not os.fork():
        parents_loop, loop = loop, asyncio.new_event_loop()
        os._exit(0 if all(is_own_answer(1000 * child + call) for call in range(100)) else 1)
assert all(is_own_answer(call) for call in range(100))
assert [os.wait()[1] for _ in range(2)] == [0, 0]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "client",
    [
        "Client(sys.argv[1], retries=0, timeout=20)",
        "Client(sys.argv[1], retries=0, timeout=20, transport=httpx.HTTPTransport())",
        "AsyncClient(sys.argv[1], retries=0, timeout=20)",
    ],
    ids=["sync", "own transport", "async"],
)
def test_forked_children_and_their_parent_each_get_their_own_answers(server_url, client):
    done = subprocess.run([sys.executable, "-c", FORKING.format(client=client), server_url], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(("cells", "most"), [(8, 8), (1 << 19, 4)], ids=["small", "large"])
def test_gathered_calls_take_turns(cells, most):
    in_flight, counts, questions = set(), [], []

    async def answer(request):
        if request.url.path == "/limits":
            questions.append(request)
            return httpx.Response(200, json=dict.fromkeys(["max_body_bytes", "max_output_bytes", "max_work"], 2**30))
        in_flight.add(request)
        counts.append(len(in_flight))
        await asyncio.sleep(0)
        in_flight.remove(request)
        return httpx.Response(200, content=OUTPUT_BODY)

    async def gather():
        async with AsyncClient(transport=httpx.MockTransport(answer)) as ops:
            return await asyncio.gather(*(ops.max_pool1d(x, 2) for x in [np.ones((1, cells), np.float32)] * 40))

    assert len(asyncio.run(gather())) == len(counts) == 40
    assert max(counts) == most
    assert len(questions) <= 1
