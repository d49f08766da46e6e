"""Models that older releases saved still load and run. Never make these files again.

Those at the top of `saved_models` come from 0.1, and run in process. Those in `client_0.1` and `client_0.2` were saved
with a client. Its port has been overwritten with zeros, which the tests replace with that of a server of their own.
"""

import asyncio
import io
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from opserve_client.torch import convert, revert

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")]

FOLDER = Path(__file__).with_name("saved_models")
LOADERS = {
    "pickled.pt": lambda path: torch.load(path, weights_only=False),
    "exported.pt2": lambda path: torch.export.load(path).module(),
    "traced.pt": torch.jit.load,
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_model_runs_and_trains(kernel_calls, name):
    saved = LOADERS[name](FOLDER / name)
    conv = nn.Conv2d(2, 4, 3, padding=1, groups=2)
    original = nn.Sequential(
        conv, nn.MaxPool2d(2), nn.AvgPool2d(2, 1), nn.AdaptiveMaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    )
    original.load_state_dict(saved.state_dict())
    x = torch.randn(1, 2, 8, 8, requires_grad=True)
    torch.testing.assert_close(*((y := model(x), torch.autograd.grad(y.sum(), x)) for model in (saved, original)))
    assert len(set(kernel_calls)) == 10
    if name == "pickled.pt":
        assert repr(revert(saved)) == repr(original)


each_release = pytest.mark.parametrize("release", ["client_0.1", "client_0.2"])


@pytest.fixture
def saved_for_the_wrong_server(release, wrong_server, server_url, monkeypatch):
    """Give a function that opens a saved file, whose address is the wrong server's. `OPSERVE_URL` is the right one."""
    monkeypatch.setenv("OPSERVE_URL", server_url)
    monkeypatch.setenv("OPSERVE_API_KEY", "loaders-key")
    old, new = b"http://127.0.0.1:00000", wrong_server.url.encode()
    assert len(old) == len(new)  # a pickle records each string's length

    def opened(name):
        path, file = FOLDER / release / name, io.BytesIO()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as target:
                for member in source.namelist():
                    target.writestr(member, source.read(member).replace(old, new))
        else:
            file.write(path.read_bytes().replace(old, new))
        assert new in file.getvalue()
        return io.BytesIO(file.getvalue())

    yield opened
    assert not wrong_server.requests


@each_release
@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_address_is_ignored(saved_for_the_wrong_server, kernel_calls, name):
    saved = LOADERS[name](saved_for_the_wrong_server(name))
    original = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, groups=2), nn.MaxPool2d(2), nn.AvgPool2d(2, 1))
    original.load_state_dict(saved.state_dict())
    x = torch.randn(1, 2, 8, 8, requires_grad=True)
    torch.testing.assert_close(*((y := model(x), torch.autograd.grad(y.sum(), x)) for model in (saved, original)))
    assert "avg_pool2d_backward" in kernel_calls
    if name == "pickled.pt":
        assert b"127.0.0.1" not in pickle.dumps(saved)
        torch.testing.assert_close(convert(saved)(x), original(x))


@each_release
def test_an_array_layers_saved_address_is_ignored(saved_for_the_wrong_server):
    *layers, awaited = pickle.load(saved_for_the_wrong_server("layers.pickle"))
    x = torch.arange(4.0).view(1, 2, 2).numpy()
    assert [layer(x).item() for layer in layers] == [3, 3, 3]
    assert asyncio.run(awaited(x)).item() == 3
