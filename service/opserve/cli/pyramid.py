"""This module defines `opserve pyramid`."""

import functools
from typing import Annotated, Literal

import typer

from .usage import ApiKey, Url, print_written

_INPUT = "Any FILE that `opserve run` takes, with two or three spatial axes."
_OUTPUT = "A .zarr, GROUP.zarr/NAME, or IMAGE.zarr/labels/NAME to add labels to an image."
_METHOD = "How cells are merged. By default it is mode for labels, and otherwise mean."
_LEVELS = "How many, with the input itself. By default, until one chunk holds a level."
_DATA_FORMAT = (
    "What the axes are, such as HWC or NCDHW, where N is time. By default, the file's names, or else the last of "
    "time, channel, z, y, x."
)
_NODATA = "Cells with this value are holes, beside the file's own, and are left out. none turns those off."
_OVERWRITE = "Replace the output even if an input, or other data, is lost."
_DEVICE = "cpu, cuda, cuda:N, or auto, which in process is the CPU."


def pyramid(
    input: Annotated[str, typer.Option("--input", metavar="FILE", help=_INPUT)],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT)],
    method: Annotated[
        Literal["mean", "mode", "median", "max", "min"] | None, typer.Option(case_sensitive=False, help=_METHOD)
    ] = None,
    levels: Annotated[int | None, typer.Option(min=1, metavar="INT", help=_LEVELS)] = None,
    data_format: Annotated[str | None, typer.Option(metavar="NAME", help=_DATA_FORMAT)] = None,
    nodata: Annotated[str | None, typer.Option(metavar="NUMBER", help=_NODATA)] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=_OVERWRITE)] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help=_DEVICE)] = "auto",
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Make an OME-Zarr pyramid of an image of any size.

    Level 0 is the input, and each next level halves the spatial axes of the last. An axis whose cells are at least
    twice as long as the shortest waits for the others. The result is OME-Zarr 0.5, and needs the extra "zarr".

    \b
    Examples:
      opserve pyramid --input stack.ome.tif -o stack.ome.zarr
      opserve pyramid --input nuclei.tif -o stack.ome.zarr/labels/nuclei
    """
    # These are imported late, to keep --help quick.
    from opserve_files.addresses import Address
    from opserve_files.fields import parse_nodata
    from opserve_files.pyramids import make_pyramid

    from .executors import operators_for
    from .progress import progress_bars

    value = None if nodata is None else parse_nodata(nodata)
    with progress_bars("written") as report, operators_for({"url": url, "api_key": api_key}) as ops:
        written = make_pyramid(
            Address("input", input),
            Address("output", output, may_pick=False),
            method=method,
            count=levels,
            ops=ops,
            overwrite=overwrite,
            nodata="none" if nodata is not None and value is None else value,
            data_format=data_format,
            device=device,
            progress=functools.partial(report, "written"),
        )
    print_written(written)
