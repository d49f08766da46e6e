"""A saved model names no server. Whoever loads it calls their own, with their own key."""

import io
import os
import pickle
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import opserve_client.torch as ours
from harness.server import running_server
from opserve_client import Client
from opserve_client import nn as array_layers
from opserve_client.torch import convert
from tests.parity.networks import assert_same_with_gradients, network, pair, sample

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("fresh_start")]


def test_a_loaded_model_trains(ops, server_url, monkeypatch):
    monkeypatch.setenv("OPSERVE_URL", server_url)
    original, converted = pair(network(), ops)
    torch.save(converted, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_with_gradients(loaded, original, sample(2, side=21))


def contents(path):
    """Return a file's bytes, with an archive's members decompressed."""
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


LOAD_AND_RUN = """
import pickle, torch, opserve_client.torch
x = torch.arange(16.0).view(1, 1, 4, 4)
models = torch.load("pickled.pt", weights_only=False), torch.export.load("exported.pt2").module()
for model in (*models, torch.jit.load("traced.pt")):
    assert model(x).item() == 15
assert pickle.load(open("layer.pickle", "rb"))(x.numpy()).item() == 15
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_another_process_calls_its_own_service_with_its_own_key(tmp_path):
    x = torch.rand(1, 1, 4, 4)
    with running_server("--api-key", "authors-key") as authors, running_server("--api-key", "loaders-key") as loaders:
        ops = Client(authors.url, api_key="authors-key")
        model = convert(nn.Sequential(nn.MaxPool2d(2), ours.MaxPool2d(2)), ops)
        torch.save(model, tmp_path / "pickled.pt")
        torch.save(model.state_dict(), tmp_path / "state.pt")
        torch.export.save(torch.export.export(model, (x,)), tmp_path / "exported.pt2")
        torch.jit.save(torch.jit.trace(model, x), tmp_path / "traced.pt")
        (tmp_path / "layer.pickle").write_bytes(pickle.dumps(array_layers.MaxPool2d(4, ops=ops)))
        for path in tmp_path.iterdir():
            assert b"authors-key" not in contents(path)
            assert authors.url.removeprefix("http://").encode() not in contents(path)
        # The author's service would refuse this key.
        environment = os.environ | {"OPSERVE_URL": loaders.url, "OPSERVE_API_KEY": "loaders-key"}
        subprocess.run([sys.executable, "-c", LOAD_AND_RUN], cwd=tmp_path, env=environment, check=True)


def test_convert_gives_loaded_layers_of_both_kinds_new_ops(client, wrong_server, monkeypatch, kernel_calls):
    monkeypatch.setenv("OPSERVE_URL", wrong_server.url)
    saved = pickle.dumps(convert(nn.Sequential(nn.MaxPool2d(2), ours.AvgPool2d(2)), Client(wrong_server.url)))
    convert(pickle.loads(saved), client)(torch.rand(1, 1, 4, 4))
    assert (kernel_calls, wrong_server.requests) == (["max_pool2d", "avg_pool2d"], [])
