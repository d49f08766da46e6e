"""Models that the first release converted and saved still load and run. Never make these files again."""

from pathlib import Path

import pytest
import torch
from torch import nn

from opserve_client.torch import revert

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
