"""`opserve pyramid`."""

from typing import Annotated, Literal

import typer

from ..usage import ApiKey, Url

_INPUT = "Any FILE that `opserve run` takes, with two or three spatial axes."
_METHOD = "How cells are merged. For labels, use mode."
_LEVELS = "How many, with the input itself. By default, until one chunk holds a level."
_DATA_FORMAT = (
    "What the axes are, such as HWC or NCDHW, where N is time. By default, the file's names, or else the last of "
    "time, channel, z, y, x."
)
_NODATA = "The value of missing cells, which are left out. By default, the file's own; none turns that off."
_DEVICE = "cpu, cuda, cuda:N, or auto, which in process is the CPU."


def pyramid(
    input: Annotated[str, typer.Option("--input", metavar="FILE", help=_INPUT)],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="A .zarr, or GROUP.zarr/NAME.")],
    method: Annotated[
        Literal["mean", "mode", "median", "max", "min"], typer.Option(case_sensitive=False, help=_METHOD)
    ] = "mean",
    levels: Annotated[int | None, typer.Option(min=1, metavar="INT", help=_LEVELS)] = None,
    data_format: Annotated[str | None, typer.Option(metavar="NAME", help=_DATA_FORMAT)] = None,
    nodata: Annotated[str | None, typer.Option(metavar="NUMBER", help=_NODATA)] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a Zarr group even if other data is lost.")
    ] = False,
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
      opserve pyramid --input labels.zarr --method mode -o labels.ome.zarr
    """
    flags = locals().copy()
    from .making import make_pyramid

    make_pyramid(flags)
