"""The `opserve` command."""

import typer

from .serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)


@app.callback()
def _about() -> None:
    """Max pooling, max unpooling and depthwise convolution over HTTP."""


def main() -> None:
    app()
