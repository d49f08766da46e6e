"""Libraries that only some files need."""

import importlib
from typing import Any


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f'it needs the extra "{extra}"; in the checkout, run pip install ".[{extra}]"') from None
