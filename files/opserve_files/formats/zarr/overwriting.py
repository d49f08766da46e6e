"""This module finds what replacing a Zarr output would lose, beyond the one array that the user named."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from opserve_core.operators import OPERATORS

from ...replacing import TEMPORARY_PREFIX
from .groups import METADATA_FILES, OWN_ATTRIBUTES, is_signed, open_group, open_node, zarr
from .ome import LABELS

_CHUNK_NAME = re.compile(r"c|(c\.)?\d+(\.\d+)*")


def _are_results(names: Collection[str]) -> bool:
    """Return whether these are a call's several results, which are known by their names."""
    return len(names) > 1 and any(set(names) <= set(operator.results) for operator in OPERATORS.values())


def lost_from(path: Path, *, is_member: bool, may_lose_signed: bool) -> Iterator[Path]:
    """Yield what would be lost. A lone array is what the user named, and so is a group of one run's results."""
    if (node := open_node(path)) is None:
        yield path
        return
    entries = [entry for entry in sorted(path.iterdir()) if entry.name not in METADATA_FILES]
    entries = [entry for entry in entries if not entry.name.startswith(TEMPORARY_PREFIX)]
    if isinstance(node, zarr().Array):
        if is_member and not (may_lose_signed and is_signed(node)):
            yield path
        else:
            yield from (entry for entry in entries if not _CHUNK_NAME.fullmatch(entry.name))
        return
    are_results = _are_results([entry.name for entry in entries])
    for entry in entries:
        if entry.name == LABELS and open_group(entry) is not None:  # Whoever wrote them, a new image has none.
            yield entry
        else:
            yield from lost_from(entry, is_member=not are_results, may_lose_signed=may_lose_signed)
    if set(node.attrs) - {OWN_ATTRIBUTES, *node.attrs.get(OWN_ATTRIBUTES, ())}:
        yield path / "attributes"
