import collections
import itertools
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tensorstore
import tifffile
import zarr

import opserve_files
from opserve_files.pyramids import levels
from tests.service.cli.conftest import snapshot

ome_models = pytest.importorskip("ome_zarr_models.v05")
OmeImage = ome_models.Image


@pytest.fixture(autouse=True)
def small_boxes(monkeypatch):
    monkeypatch.setattr(levels, "CHUNK_SIDES", {2: 8, 3: 8})
    monkeypatch.setattr(levels, "LEAST_BOX_BYTES", 1024)


def cells(shape, dtype="uint16"):
    return np.random.default_rng(0).integers(0, 5, shape).astype(dtype)


def read_pyramid(path):
    """The levels as TensorStore reads them, and the metadata, once they have been validated."""
    group = zarr.open_group(path, mode="r")
    OmeImage.from_zarr(group)
    (pyramid,) = group.attrs["ome"]["multiscales"]
    stores = [f"file://{Path(path, level['path']).absolute()}/" for level in pyramid["datasets"]]
    return [tensorstore.open({"driver": "zarr3", "kvstore": at}).result().read().result() for at in stores], pyramid


def check_levels(found, first, steps, method):
    wanted = [first]
    for step in steps:
        wanted.append(tensorstore.downsample(tensorstore.array(wanted[-1]), step, method).read().result())
    for level, want in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(level, want, strict=True)


@pytest.mark.parametrize(
    ("method", "dtype", "names", "shape", "chunks", "ome_names", "level_count"),
    [
        ("mean", "uint16", "zyx", (19, 33, 21), (8, 8, 8), "zyx", 4),
        ("mode", "int64", "zyx", (11, 13, 17), (1, 13, 17), "zyx", 3),
        ("median", "float32", "yxc", (37, 29, 3), (5, 16, 2), "cyx", 3),
        ("max", "bool", "cztxy", (2, 5, 3, 9, 10), (1, 3, 2, 9, 4), "tczyx", 2),
        ("min", "int8", "tyx", (3, 1, 35), (3, 1, 7), "tyx", 4),
    ],
)
def test_levels_equal_tensorstores_from_one_reading(
    opserve, monkeypatch, method, dtype, names, shape, chunks, ome_names, level_count
):
    data = cells(shape, dtype)
    zarr.create_array("in.zarr", data=data, chunks=chunks, dimension_names=list(names))
    reads, get = collections.Counter(), zarr.storage.LocalStore.get

    def counted_get(store, key, *arguments, **options):
        reads[key] += key.startswith("c/")
        return get(store, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted_get)
    assert opserve(f"pyramid --input in.zarr -o out.ome.zarr --method {method}").status == 0
    assert max(reads.values()) == 1

    found, pyramid = read_pyramid("out.ome.zarr")
    assert [axis["name"] for axis in pyramid["axes"]] == list(ome_names)
    steps = [[2 if name in "zyx" else 1 for name in ome_names]] * (level_count - 1)
    check_levels(found, data.transpose([names.index(name) for name in ome_names]), steps, method)


def test_long_cells_wait_and_sizes_and_channels_are_kept(opserve, where):
    data = cells((5, 2, 18, 21))
    sizes = {"PhysicalSizeZ": 1.5, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5}
    tifffile.imwrite("in.ome.tif", data, metadata={"axes": "ZCYX", "Channel": {"Name": ["DAPI", "GFP"]}, **sizes})
    assert opserve(f"pyramid --input in.ome.tif -o out.ome.zarr --levels 3 {where}").status == 0

    found, pyramid = read_pyramid("out.ome.zarr")
    check_levels(found, data.swapaxes(0, 1), [[1, 1, 2, 2], [1, 2, 2, 2]], "mean")
    scales, origins = zip(*(level["coordinateTransformations"] for level in pyramid["datasets"]), strict=True)
    scales, origins = np.array([s["scale"] for s in scales]), np.array([o["translation"] for o in origins])
    assert scales.tolist() == [[1, 1.5, 0.5, 0.5], [1, 1.5, 1, 1], [1, 3, 2, 2]]
    np.testing.assert_array_equal(origins, origins[0] + (scales - scales[0]) / 2)
    assert [axis.get("unit") for axis in pyramid["axes"]] == [None, *["micrometer"] * 3]
    channels = zarr.open_group("out.ome.zarr").attrs["ome"]["omero"]["channels"]
    assert [channel["label"] for channel in channels] == ["DAPI", "GFP"]


def test_missing_cells_are_left_out_at_every_level(opserve):
    np.save("in.npy", np.array([[[-9], [4], [-9], [-9]], [[2], [-9], [-9], [-9]]], ">i2"))
    assert opserve("pyramid --input in.npy -o out.zarr --nodata -9 --levels 3 --data-format HWC").status == 0
    assert [level.tolist() for level in read_pyramid("out.zarr")[0][1:]] == [[[[3, -9]]], [[[3]]]]


def test_a_map_keeps_its_holes_and_gets_scales_that_grow(opserve):
    place = [(33550, "d", 3, (30, 30, 0)), (33922, "d", 6, (0, 0, 0, 500, 900, 0)), (42113, "s", 0, "-9999")]
    keys = (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633))
    tifffile.imwrite("map.tif", np.array([[1, -9999], [3, 5]], "float32"), extratags=[*place, keys])
    assert opserve("pyramid --input map.tif -o out.zarr --levels 2").status == 0
    found, pyramid = read_pyramid("out.zarr")
    scale, translation = pyramid["datasets"][1]["coordinateTransformations"]
    assert (found[1].tolist(), scale["scale"], translation["translation"]) == ([[3]], [60, 60], [-870, 530])
    assert pyramid["coordinateTransformations"] == [{"type": "scale", "scale": [-1, 1]}]


@pytest.mark.parametrize("cell_size", [-1.0, 0.0, float("inf"), float("nan")])
def test_levels_end_whatever_size_a_file_gives_its_cells(cell_size):
    found = itertools.islice(levels.all_levels((4, 4), [cell_size, 1.0]), 4)
    assert [level.shape for level in found] == [(4, 4), (2, 2), (1, 1)]


@pytest.mark.parametrize(
    ("shape", "chunk"), [((10**5,) * 3, (128,) * 3), ((10**5, 2048, 2048), (1, 2048, 2048)), ((10**5,) * 3, (1,) * 3)]
)
def test_boxes_stay_small_at_any_size(monkeypatch, shape, chunk):
    monkeypatch.undo()
    assert np.prod(levels.cuts_for(shape, [0, 1, 2], chunk, 2).box) * 2 <= levels.MOST_BOX_BYTES


def test_labels_are_listed_in_their_image_and_are_not_lost_with_it(opserve):
    np.save("in.npy", cells((9, 20)))
    np.save("floats.npy", cells((9, 20), "float32"))
    image, labels = "pyramid --input in.npy -o i.ome.zarr --levels 2", "pyramid --method mode -o i.ome.zarr/labels"
    for line in (image, image, *(f"{labels}/{name} --input in.npy" for name in ("cells", "nuclei", "cells"))):
        assert opserve(line)[::2] == (0, "")
    assert OmeImage.from_zarr(zarr.open_group("i.ome.zarr")).labels.ome_attributes.labels == ["cells", "nuclei"]
    label = ome_models.ImageLabel.from_zarr(zarr.open_group("i.ome.zarr/labels/cells")).ome_attributes
    assert (label.image_label.source.image, len(label.multiscales[0].datasets)) == ("../../", 2)
    assert "--method mode" in opserve(f"{labels}/cells --input in.npy --method mean").err

    before = snapshot()
    assert "would lose i.ome.zarr/labels" in opserve(image).err
    assert "are integers" in opserve(f"{labels}/cells --input floats.npy --method max").err
    assert "as many levels" in opserve(f"{labels}/cells --input in.npy --levels 3").err
    assert snapshot() == before
    assert opserve(f"{image} --overwrite").status == 0 and not Path("i.ome.zarr/labels").exists()


def test_an_error_loses_nothing_and_a_pyramid_replaces_its_own(opserve):
    np.save("in.npy", cells((9, 20), "float32"))
    np.save("line.npy", cells(9))
    np.save("mask.npy", cells((4, 4), bool))
    zarr.create_array("other.zarr", name="raw", data=cells((40, 40)), chunks=(8, 8))
    shutil.copytree("other.zarr/raw", "broken.zarr")
    Path("broken.zarr/c/3/3").write_bytes(b"torn")
    assert opserve("pyramid --input in.npy -o out.zarr").status == 0
    before = snapshot()
    for flags, cause in {
        "--input in.npy -o other.zarr": "would lose other.zarr/raw",
        "--input in.npy -o out.npy": ".ome.zarr",
        "--input in.npy -o out.zarr --method mode": "float32",
        "--input in.npy -o out.zarr --levels 7": "after 6 levels",
        "--input in.npy -o out.zarr --nodata hole": "nodata",
        "--input line.npy -o out.zarr": "2 to 5 axes",
        "--input mask.npy -o out.zarr --method mean": "--method mode",
        "--input broken.zarr -o out.zarr": "--input broken.zarr",
    }.items():
        status, _, error = opserve(f"pyramid {flags}")
        assert (status, error.count("\n")) == (2, 1) and cause in error, error
    assert snapshot() == before

    assert opserve("pyramid --input in.npy -o out.zarr --levels 1").status == 0
    assert len(read_pyramid("out.zarr")[0]) == 1 and not Path("out.zarr/1").exists()


def test_labels_take_their_images_axes_sizes_and_levels_and_the_mode(opserve):
    sizes = {"PhysicalSizeZ": 1, "PhysicalSizeY": 0.25, "PhysicalSizeX": 0.25}
    tifffile.imwrite("in.ome.tif", cells((5, 2, 18, 21)), metadata={"axes": "ZCYX", **sizes})
    tifffile.imwrite("labels.tif", labels := np.uint16([7, 101])[cells((5, 18, 21)) % 2])
    tifffile.imwrite("other.tif", labels[:, 1:])
    opserve_files.pyramid("in.ome.tif", "i.ome.zarr", levels=4)
    opserve_files.pyramid(Path("labels.tif"), Path("i.ome.zarr/labels/cells"))
    (image, of_image), (found, of_labels) = map(read_pyramid, ("i.ome.zarr", "i.ome.zarr/labels/cells"))
    assert of_labels == of_image and [level.shape[1:] for level in found] == [level.shape[1:] for level in image]
    check_levels(found, labels[None], [[1, 1, 2, 2], [1, 1, 2, 2], [1, 2, 2, 2]], "mode")
    assert "must be the same" in opserve("pyramid --input other.tif -o i.ome.zarr/labels/other").err


def test_labels_follow_an_image_that_another_program_rounded_down(opserve):
    axes = [{"name": name, "type": "space"} for name in "yx"]
    datasets = [{"path": f"s{n}", "coordinateTransformations": [{"type": "scale", "scale": [n, n]}]} for n in (1, 4)]
    said = {"ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}}
    group = zarr.create_group("i.zarr", attributes=said)
    for name, shape in (("s1", (19, 37)), ("s4", (4, 9))):
        group.create_array(name, data=cells(shape), dimension_names="yx")
    np.save("labels", labels := cells((19, 37)))
    assert opserve("pyramid --input labels.npy -o i.zarr/labels/a")[::2] == (0, "")
    whole, quarter = read_pyramid("i.zarr/labels/a")[0]
    check_levels([whole[:16, :36], quarter], labels[:16, :36], [[4, 4]], "mode")


def test_a_pictures_pyramid_has_its_colours_and_weighs_them_by_alpha(opserve):
    imagecodecs.imwrite("in.png", np.tile(np.uint8([[[255] * 4, [0] * 4]]), (20, 20, 1)))
    assert opserve("pyramid --input in.png -o p.ome.zarr --levels 2")[::2] == (0, "")
    channels = zarr.open_group("p.ome.zarr").attrs["ome"]["omero"]["channels"]
    assert [channel["color"] for channel in channels[:3]] == ["FF0000", "00FF00", "0000FF"]
    assert (read_pyramid("p.ome.zarr")[0][1].T == [255, 255, 255, 128]).all()


def test_a_result_of_a_pyramid_has_its_levels_and_a_converters_root_opens(opserve):
    np.save("in", cells((20, 30)))
    zarr.create_group("root.zarr", attributes={"ome": {"bioformats2raw.layout": 3}}).create_group("OME")
    assert opserve("pyramid --input in.npy -o root.zarr/0 --levels 3").status == 0
    assert opserve("run maxpool2d -k 1 --input root.zarr -o same.zarr")[::2] == (0, "")
    (was, said), (now, says) = read_pyramid("root.zarr/0"), read_pyramid("same.zarr")
    assert says == said and [level.tolist() for level in now] == [level.tolist() for level in was]
