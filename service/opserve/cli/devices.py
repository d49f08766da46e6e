"""This module defines `opserve devices`."""

import dataclasses
from typing import Any

import typer

from opserve_core.tables import table

from .usage import ApiKey, Url, UsageError, size_text


def _found_here() -> dict[str, Any]:
    from opserve_kernels import get_num_threads
    from opserve_kernels.api import discover

    found = discover()
    gpus = [{"device": f"cuda:{gpu.index}", **dataclasses.asdict(gpu)} for gpu in found.gpus]
    cpu = {"device": "cpu", "name": "CPU", "threads": get_num_threads()}
    return {"devices": [cpu, *gpus], "problems": found.problems}


def _found_at(url: str, api_key: str | None) -> dict[str, Any]:
    from opserve_client import Client, OpserveError

    try:
        with Client(url, api_key=api_key, retries=1) as client:
            return client.devices()
    except OpserveError as error:
        raise UsageError(str(error)) from None


def devices(url: Url = None, api_key: ApiKey = None) -> None:
    """List the devices that work, and say why any GPU does not.

    \b
    Examples:
      opserve devices
      opserve devices --url http://127.0.0.1:8000
    """
    found = _found_at(url, api_key) if url else _found_here()
    rows = [
        (d["device"], d["name"], size_text(d["memory_bytes"]) if "memory_bytes" in d else f"threads: {d['threads']}")
        for d in found["devices"]
    ]
    problems = [f"GPU not usable: {problem}" for problem in found["problems"]]
    typer.echo("\n".join([f"Devices of {url or 'this machine'}:", *table(rows), *problems]))
