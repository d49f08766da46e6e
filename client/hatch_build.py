"""This build hook puts `opserve_core` into the SDK's wheel and sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeCore(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Include the package from wherever it is: inside an unpacked sdist, or beside this folder in a checkout."""
        root = Path(self.root)
        parent = root if (root / "PKG-INFO").exists() else root.parent / "core"
        build_data["force_include"][str(parent / "opserve_core")] = "opserve_core"
