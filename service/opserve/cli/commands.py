"""This module lists the commands. NumPy and the operators are imported only once a command needs them."""

import importlib
import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from opserve_core.errors import ArgumentError, suggestion
from opserve_core.version import VERSION

from .usage import UsageError, complain

_ABOUT = """Pooling, unpooling and depthwise convolution: a service, and commands for arrays and images.

\b
Examples:
  opserve serve --port 8000
  opserve run maxpool2d --input x.npy -k 3 -s 2 -o pooled.npz
  opserve pyramid --input stack.ome.tif -o stack.ome.zarr
  opserve shape maxpool2d --input 8x64x112x112 -k 3 -s 2 -p 1
  opserve verify maxpool2d --input x.npy -k 3 -s 2 --output mine.npy
  opserve run maxpool2d --help
"""
_PLAIN = ("serve", "devices", "pyramid")  # Each is a function in a module of its name.
# Each has a module of its name, whose `command` makes the command for one operator.
_FOR_EACH_OPERATOR = {
    "run": """Run an operator, or a pipeline, on arrays or images of any size.

\b
Examples:
  opserve run maxpool2d --input x.npy -k 2 -o pooled.npz
  opserve run avgpool3d --input volume.zarr -k 2 -o half.zarr
  opserve run pipeline --steps top_hat.json --input raw/ -o flat/
  opserve run maxunpool2d --input pooled.npz:output --indices pooled.npz \\
      -k 2 -o unpooled.npz
  opserve run depthwise_conv2d --input x.npy --weight w.npy -p same \\
      -o y.npz --url http://127.0.0.1:8000
""",
    "shape": """Print a window's geometry and the results' shapes.

\b
Examples:
  opserve shape maxpool2d --input 8x64x112x112 -k 3 -s 2 -p 1 --ceil-mode
  opserve shape depthwise_conv1d --input 4,100 --weight 4,1,7 -p same
""",
    "verify": """Compare your own kernel's results with the right answer.

Exits with 0 if they are right, 1 if they are wrong, and 2 if they could not be compared.

\b
Examples:
  opserve verify maxpool2d --input x.npy -k 3 --output y.npy --indices i.npy
  opserve verify depthwise_conv2d --input x.npy --weight w.npy --output y.npy
""",
}


class _Operators(TyperGroup):
    """This group has one command for each row of the operator table."""

    def list_commands(self, ctx: Any) -> list[str]:
        from opserve_core.operators import OPERATORS

        return [*OPERATORS, *(["pipeline"] if self.name == "run" else [])]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        from opserve_core.operators import OPERATORS

        spellings = OPERATORS | {operator.function_name: operator for operator in OPERATORS.values()}
        name = cmd_name.lower().replace("-", "_")
        if name not in spellings and name not in self.list_commands(ctx):
            raise UsageError(f"there is no operator {cmd_name!r}; {suggestion(name, self.list_commands(ctx))}")
        module = importlib.import_module(f"{__package__}.{self.name}")
        return module.command(spellings[name]) if name in spellings else module.pipeline_command()


class _Commands(TyperGroup):
    """This group imports a plain command only when it is asked for, as the service's settings are slow to load."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [*_PLAIN, *super().list_commands(ctx)]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in _FOR_EACH_OPERATOR:
            return super().get_command(ctx, cmd_name)
        if cmd_name not in _PLAIN:
            raise UsageError(f"there is no command {cmd_name!r}; {suggestion(cmd_name, self.list_commands(ctx))}")
        single = typer.Typer(add_completion=False, rich_markup_mode=None)
        single.command()(getattr(importlib.import_module(f"{__package__}.{cmd_name}"), cmd_name))
        return typer.main.get_command(single)


app = typer.Typer(
    cls=_Commands,
    help=_ABOUT,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _help in _FOR_EACH_OPERATOR.items():
    _group = typer.Typer(cls=_Operators, help=_help, subcommand_metavar="OPERATOR [FLAGS]", rich_markup_mode=None)
    app.add_typer(_group, name=_name)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"opserve {VERSION}")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def run_command(arguments: list[str]) -> None:
    if not arguments or (len(arguments) == 1 and arguments[0] in (*_FOR_EACH_OPERATOR, "pyramid")):
        arguments.append("--help")
    try:
        sys.exit(app(arguments, prog_name="opserve", standalone_mode=False))
    except (UsageError, ArgumentError) as error:
        message = re.sub(r"\b(give|with|use) data_format\b", r"\1 --data-format", str(error))
    except typer.TyperException as error:
        message = error.format_message()
    except MemoryError as error:
        message = f"there is not enough memory: {error}"
    complain(message)
    sys.exit(2)
