"""OME-Zarr's labels: pyramids at IMAGE/labels/NAME, which viewers find by a list in that group."""

from pathlib import Path

from ..extras import library
from ..ome_zarr import level_paths
from ..overwriting import LABELS
from ..zarr_groups import open_group


def levels_of_labelled_image(path: Path) -> int:
    """How many. It is 0 unless `path` is a place for an image's labels."""
    image = open_group(path.parent.parent) if path.parent.name == LABELS else None
    return 0 if image is None else len(level_paths(image))


def add_to_list(path: Path) -> None:
    group = library("zarr", extra="zarr").open_group(path.parent, mode="r+", use_consolidated=False)
    said = group.attrs.get("ome", {})
    if path.name not in (names := said.get(LABELS, [])):
        group.attrs["ome"] = {"version": "0.5", **said, LABELS: [*names, path.name]}
