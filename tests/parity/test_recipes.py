"""The recipes of docs/arrays.md, run as they are written.

To add one, add a row to that page's table: the peers' expressions, opserve's, and how far integer results may differ.
They may use `x`, `k`, the libraries in `PEERS`, and the names that the Python block above the table defines.
"""

import functools
import re

import bottleneck
import cv2
import numpy as np
import pytest
import tensorstore
import xarray
from scipy import ndimage
from skimage import data, measure, morphology

import opserve_kernels
from harness.server import REPOSITORY
from opserve_core.operators import OPERATORS

pytestmark = pytest.mark.parity

LIBRARIES = (bottleneck, cv2, measure, morphology, ndimage, tensorstore, xarray)
PEERS = {library.__name__.rpartition(".")[2]: library for library in LIBRARIES} | {"np": np}
SECTION = (REPOSITORY / "docs/arrays.md").read_text(encoding="utf-8").split("## From other libraries")[1]
[DEFINITIONS] = re.findall(r"```python\n(.*?)```", SECTION, re.S)
ROWS = [line.strip("|").split("|") for line in SECTION.splitlines() if line.startswith("|")][2:]
RECIPES = [(peer, ours.strip(" `"), int(most)) for peers, ours, most in ROWS for peer in peers.split("`")[1::2]]
FUNCTION_NAMES = [operator.function_name for operator in OPERATORS.values()]

COLOUR = data.astronaut()[100:113, 180:197]  # no window divides these sides
GREY = COLOUR[..., 1].copy()
PICTURES = [GREY, COLOUR, GREY * np.float32(1.7) - 200, COLOUR * np.float32(1.7) - 200]


@pytest.mark.parametrize(("peer", "ours", "most_difference"), RECIPES)
def test_a_recipe_gives_what_its_peer_gives(peer, ours, most_difference):
    for x in PICTURES:
        functions = {name: getattr(opserve_kernels, name) for name in FUNCTION_NAMES}
        for name in FUNCTION_NAMES:
            if name.endswith("2d"):
                functions[name] = functools.partial(functions[name], data_format="HWC"[: x.ndim])
        for k in (4, 5):
            exec(DEFINITIONS, names := {"x": x, "k": k, **PEERS, **functions})
            got, want = eval(ours, names), np.asarray(eval(peer, names))
            case = f"{x.dtype}{list(x.shape)}, k = {k}"
            assert got.dtype == want.dtype, case
            is_summed = got.dtype.kind == "f" and ours.startswith(("avg", "std", "depthwise", "gaussian"))
            tolerance = {"rtol": 1e-5, "atol": 1e-3} if is_summed else {"rtol": 0, "atol": most_difference}
            np.testing.assert_allclose(got.astype(float), want.astype(float), **tolerance, err_msg=case, strict=True)


def test_means_are_rounded_as_the_page_says():
    x = data.camera()[100:160, 180:260]
    means = x.reshape(30, 2, 40, 2).mean((1, 3))
    np.testing.assert_array_equal(opserve_kernels.avg_pool2d(x, 2), np.rint(means))
    np.testing.assert_array_equal(cv2.resize(x, (40, 30), interpolation=cv2.INTER_AREA), np.floor(means + 0.5))
    down_the_rows = x.reshape(30, 2, 80).sum(1) // 2
    np.testing.assert_array_equal(
        ndimage.uniform_filter(x, 2)[1::2, 1::2], down_the_rows.reshape(30, 40, 2).sum(2) // 2
    )
