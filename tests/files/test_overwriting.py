"""`opserve run` removes no data but what its output names, or what it wrote itself."""

from pathlib import Path

import numpy as np
import pytest
import zarr

from opserve_core.pieces.storage import Storage
from tests.service.cli.conftest import snapshot

RAW = np.arange(16, dtype="float32").reshape(4, 4)
HALF = [[2.5, 4.5], [10.5, 12.5]]
HALVE = "run avgpool2d -k 2"


@pytest.fixture(params=[2, 3])
def group(request, opserve):
    group = zarr.create_group("a.zarr", zarr_format=request.param)
    for name in ("raw", "nested/labels"):
        group.create_array(name, data=RAW)
    return group


@pytest.mark.parametrize(
    ("source", "output", "advice"),
    [
        ("a.zarr:raw", "a.zarr/", "lose a.zarr/nested/labels, a.zarr/raw; give -o a.zarr/NAME, or --overwrite"),
        ("a.npz:raw", "link.zarr", "a.zarr/raw"),
        ("a.zarr:raw", "a.zarr/raw", "lose raw; give another name"),
        ("a.zarr:raw", "member.zarr", "lose raw"),
        ("a.zarr:raw", "a.zarr/nested", "lose nested/labels"),
        ("a.zarr:raw", "described.zarr", "lose described.zarr/attributes"),
        ("array.zarr/x.npy", "array.zarr", "lose array.zarr/x.npy"),
        ("a.npz:raw", "a.npz", "lose an input"),
        ("link.npz:raw", "./a.npz", "lose an input"),
    ],
)
def test_other_data_is_lost_only_with_overwrite(opserve, group, source, output, advice):
    np.savez("a", raw=RAW, labels=RAW)
    zarr.create_group("described.zarr", attributes={"sample": 7})
    zarr.create_array("array.zarr", data=RAW)
    np.save("array.zarr/x", RAW)
    Path("member.zarr").symlink_to("a.zarr/raw")
    for suffix in (".zarr", ".npz"):
        Path(f"link{suffix}").symlink_to(f"a{suffix}")
    before = snapshot()
    status, _, err = opserve(f"{HALVE} --input {source} -o {output}")
    assert (status, err.count("\n"), snapshot()) == (2, 1, before)
    assert advice in err
    assert opserve(f"{HALVE} --input {source} -o {output} --overwrite").status == 0
    assert (np.load(output)["output"] if "npz" in output else zarr.open_array(output)[...]).tolist() == HALF


@pytest.mark.parametrize(
    "line",
    [
        f"{HALVE} --input p.ome.zarr -o p.ome.zarr",
        f"{HALVE} --input p.ome.zarr/crops/cells -o p.ome.zarr",
        f"{HALVE} --input p.ome.zarr:crops/cells/1 -o p.ome.zarr/crops",
        f"{HALVE} --input x.npy -o p.ome.zarr/1",
        "pyramid --input p.ome.zarr:1 -o p.ome.zarr",
        f"{HALVE} --input g.zarr -o g.zarr/half",
        f"{HALVE} --input peaks.npz:output -o peaks.npz",
    ],
)
def test_earlier_results_are_kept_if_they_are_an_input_or_lie_beside_one(opserve, line):
    np.save("x", RAW)
    np.savez("peaks", output=RAW, indices=RAW)
    for output in ("p.ome.zarr", "p.ome.zarr/crops/cells"):
        assert opserve(f"pyramid --input x.npy --levels 2 -o {output}").status == 0
    assert opserve(f"{HALVE} --input x.npy -o g.zarr/half").status == 0
    before = snapshot()
    status, _, err = opserve(line)
    assert (status, snapshot()) == (2, before) and "--overwrite" in err
    assert opserve(f"{line} --overwrite").status == 0


def test_a_damaged_input_is_named_and_not_the_output_that_is_checked_first(opserve):
    for name in ("in.zarr", "out.zarr"):
        zarr.create_array(name, data=RAW)
    Path("in.zarr/zarr.json").write_text('{"zarr_format": 3, "node_type": "array"}')
    assert "--input in.zarr: it is damaged" in opserve(f"{HALVE} --input in.zarr -o out.zarr").err


def test_a_groups_only_array_is_still_found_once_a_result_lies_beside_it(opserve):
    zarr.create_array("a.zarr", name="raw", data=RAW)
    for _ in range(2):
        assert opserve(f"{HALVE} --input a.zarr -o a.zarr/half")[::2] == (0, "")
    assert zarr.open_array("a.zarr/half")[...].tolist() == HALF


def test_some_places_are_refused_even_with_overwrite(opserve, group):
    Path("notes.zarr").mkdir()
    Path("notes.zarr/thesis.txt").write_text("years of work")
    before = snapshot()
    for output, cause in {
        "notes.zarr": "folder of other files",
        "notes.zarr/half": "not a Zarr group",
        "a.zarr/raw/half": "not a Zarr group",
        "a.zarr/.zmetadata": "keeps that name",
        "a.zarr:half": ".zarr/NAME",
    }.items():
        status, _, err = opserve(f"{HALVE} --input a.zarr:raw -o {output} --overwrite")
        assert (status, snapshot()) == (2, before)
        assert cause in err


@pytest.mark.parametrize("output", ["a.zarr/half", "a.zarr/nested/half", "a.zarr/new/half", "new.zarr/new/half"])
def test_a_result_joins_a_group_and_replaces_an_earlier_one(opserve, group, output):
    before = snapshot()
    for operator in ("maxpool2d", "avgpool2d", "avgpool2d"):
        assert opserve(f"run {operator} -k 2 --input a.zarr:raw -o {output}")[::2] == (0, "")
    root, name = output.split("/", 1)
    assert zarr.open_group(root)[name][...].tolist() == HALF
    assert snapshot().items() > before.items()


def test_results_in_a_group_are_found_by_the_names_that_are_printed(opserve, group):
    output, indices = opserve("run maxpool2d -k 2 --input a.zarr/raw -o a.zarr/peaks").out.split()[::4]
    assert opserve(f"verify maxpool2d -k 2 --input a.zarr/raw --output {output} --indices {indices}").status == 0
    assert "[1, 1]" in opserve(f"shape maxpool2d -k 2 --input {output}").out


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_group_that_lists_its_members_lists_the_result(opserve, group):
    zarr.consolidate_metadata("a.zarr")
    assert opserve(f"{HALVE} --input a.zarr:raw -o a.zarr/nested/half")[::2] == (0, "")
    listed = zarr.open_consolidated("a.zarr")
    assert (listed["nested/half"][...].tolist(), listed["raw"][...].tolist()) == (HALF, RAW.tolist())


@pytest.mark.parametrize(("name", "status"), [("theirs", 0), ("half", 2)])
def test_what_another_program_writes_in_mid_run_is_kept(opserve, monkeypatch, name, status):
    def write_both(*arguments, write=Storage.write):
        write(*arguments)
        zarr.create_array("new.zarr", name=name, data=RAW)

    np.save("x", RAW)
    monkeypatch.setattr(Storage, "write", write_both)
    assert opserve(f"{HALVE} --input x.npy -o new.zarr/half").status == status
    got = {member: array[...].tolist() for member, array in zarr.open_group("new.zarr").arrays()}
    assert got == {"half": HALF} | {name: RAW.tolist()}


def test_a_group_of_results_is_replaced_until_something_is_added_to_it(opserve):
    np.save("x", RAW)
    for name in ("output", "indices"):  # as every release has written them
        zarr.create_array("y.zarr", name=name, data=RAW)
    line = "run maxpool2d -k 2 --input x.npy -o y.zarr"
    assert opserve(line).status == opserve(line).status == 0
    zarr.create_array("y.zarr", name="mine", data=RAW)
    assert "y.zarr/mine" in opserve(line).err


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.zarr", "x.tif", "x.png"])
def test_no_input_is_replaced_without_overwrite(opserve, name):
    np.save("raw", RAW.astype("uint8"))
    np.save("f", np.ones((2, 2), bool))
    assert opserve(f"run avgpool2d -k 1 --input raw.npy -o {name}").status == 0
    Path(f"link-{name}").symlink_to(name)
    before = snapshot()
    for flags in (
        f"--input {name} -o {name}",
        f"--input link-{name} -o ./{name}",
        "--input raw.npy --footprint f.npy -o f.npy",
    ):
        status, _, err = opserve(f"{HALVE} {flags}")
        assert (status, snapshot()) == (2, before) and "lose an input" in err
    assert "[2, 2]" in opserve(f"{HALVE} --input {name} -o {name} --overwrite").out
