"""The examples, run as programs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import ExifTags, Image
from skimage import data

pytestmark = pytest.mark.parity

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(server_url, tmp_path):
    def run(name, *arguments):
        command, environment = [sys.executable, EXAMPLES / name, *arguments], os.environ | {"OPSERVE_URL": server_url}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run


def test_the_shipped_photograph_is_pooled_and_saved(run, tmp_path):
    result = run("pool_photograph.py")
    assert result.returncode == 0, result.stderr
    assert "(3, 256, 256): values and indices equal PyTorch's" in result.stdout
    picture, photo = np.array(Image.open(tmp_path / "out/pooled.png")), data.astronaut()
    np.testing.assert_array_equal(picture[:, :512], photo)
    np.testing.assert_array_equal(picture[100, 512 + 100], photo[199:202, 199:202].max(axis=(0, 1)))


def test_a_grey_photograph_taken_sideways_is_pooled_upright(run, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(data.camera()[:301]).save(tmp_path / "my photo.jpg", exif=exif)
    result = run("pool_photograph.py", "my photo.jpg", "--out", "mine.png")
    assert result.returncode == 0, result.stderr
    assert Image.open(tmp_path / "mine.png").size == (301 + 151 + 301, 512)


def test_a_missing_photograph_is_one_line(run):
    result = run("pool_photograph.py", "absent.png")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "absent.png" in result.stderr


@pytest.mark.parametrize("on_a_service", [False, True])
def test_a_converted_resnet_sees_the_same_cat(run, server_url, tmp_path, on_a_service):
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    result = run("convert_resnet.py", "cat.png", *(["--url", server_url] if on_a_service else []))
    assert result.returncode == 0, result.stderr
    theirs, ours = re.findall(r"class (\d+) .* ms", result.stdout)
    assert theirs == ours
    assert 281 <= int(ours) <= 285  # ImageNet's house cats


@pytest.mark.parametrize("on_a_service", [False, True])
def test_peaks_and_pyramid(run, server_url, tmp_path, on_a_service):
    result = run("peaks_and_pyramid.py", *(["--url", server_url] if on_a_service else []))
    assert result.returncode == 0, result.stderr
    assert "equals SciPy's" in result.stdout
    means = data.hubble_deep_field().reshape(436, 2, 500, 2, 3).mean(axis=(1, 3))
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out/pyramid.zarr/1")[:], np.rint(means))
