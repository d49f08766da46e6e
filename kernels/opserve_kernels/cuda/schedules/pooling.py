"""Pooling, with any reduction."""

from ..launches import ABSENT, Grid, Launch, type_macros
from .schedule import Schedule
from .tiles import POOLING, tile_grid, tile_launch


def schedule_pooling(reduction: str, schedule: Schedule) -> None:
    """`reduction` is a file of `kernels/reductions`."""
    input, output, indices = map(schedule.operand, ("input", "output", "indices"))
    axes, attributes, shape = schedule.problem.axes, schedule.problem.attributes, output.spec.shape
    files, macros = [f"reductions/{reduction}", "window.cu"], type_macros(input.spec.dtype, indices.spec.dtype)
    if tile := schedule.tile(POOLING, axes, input):
        macros |= {"INDEXED": int(indices is not ABSENT)}
        threads = tile_grid(tile, shape[:2], shape[2:])
        launch = tile_launch(
            files,
            macros,
            tile,
            axes,
            threads,
            schedule.alignments,
            fine=input,
            coarse=[output, indices],
            attributes=attributes,
        )
    else:
        threads = Grid(shape, input.is_channels_last)
        launch = Launch(files, macros, [input, output, indices], threads, axes=axes, attributes=attributes)
    schedule.steps.append(launch)
