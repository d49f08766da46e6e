"""Staging for a statistic that sorts: each cell's key, and whether it counts."""

from ...jit.code import Operand, Value
from ...statistics.ranked import Ranked
from .stage import Cells, Stage


class Keys:
    """A cell that does not count has the highest key. Without `has_gaps` there is none under any window."""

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

    def at(self, offset: Operand) -> Value:
        return self._stage.code.load(self._keys + offset * self.size, self._scalar)

    def count_at(self, offset: Operand) -> Value:
        """1 or 0."""
        return self._stage.code.load(self._counts + offset * self.size, self._scalar)
