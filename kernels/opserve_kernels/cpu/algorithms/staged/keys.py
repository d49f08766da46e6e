"""This module stages cells for a statistic that sorts: it stores each cell's key, and whether the cell counts."""

from ...jit.code import Operand, Value
from ...statistics.ranked import Ranked
from .stage import Cells, Stage


class Keys:
    """These are a unit's keys. A cell that does not count has the highest, and `has_gaps` says if there can be one."""

    def __init__(self, stage: Stage, statistic: Ranked, lanes: int, has_gaps: bool) -> None:
        code, sizes = stage.code, stage.sizes
        self._stage, self._scalar, self.size = stage, stage.element.stored, stage.element.size
        self._keys, self._counts = (stage.claim(sizes.staged[0] * self.size) for _ in range(2))

        def put(cells: Cells) -> None:
            keys = statistic.key_of(cells.values)
            if has_gaps:
                counted = cells.counted & ~statistic.is_missing(cells.values)
                keys = counted.select(keys, statistic.highest_key)
                code.store(self._counts + cells.offset * self.size, counted.cast("zext", self._scalar))
            code.store(self._keys + cells.offset * self.size, keys)

        stage.fill(lanes, put)

    @property
    def buffers(self) -> tuple[Value, Value]:
        """Return the addresses of the keys and of the counts, which have the same size, for a sort to reuse."""
        return self._keys, self._counts

    def at(self, offset: Operand) -> Value:
        return self._stage.code.load(self._keys + offset * self.size, self._scalar)

    def count_at(self, offset: Operand) -> Value:
        """Return 1 if the cell counts, and 0 if not."""
        return self._stage.code.load(self._counts + offset * self.size, self._scalar)
