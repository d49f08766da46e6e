"""Staging for a statistic that sorts: each cell's key, and whether it counts."""

from ...jit.code import BIT, Operand, Value, Variable
from ...statistics.ranked import Ranked
from .stage import Cells, Stage


class Keys:
    """A cell that does not count has the highest key. Without `has_gaps` there is none under any window."""

    def __init__(self, stage: Stage, statistic: Ranked, lanes: int, has_gaps: bool) -> None:
        code, sizes = stage.code, stage.sizes
        self._stage, self._lanes, self._scalar, self.size = stage, lanes, stage.element.stored, stage.element.size
        self._keys, self._counts = (stage.claim(sizes.staged[0] * self.size) for _ in range(2))
        self.results = stage.claim(sizes.results[0] * self.size)
        are_missing = Variable(code.constant(BIT, 0, lanes))

        def put(cells: Cells) -> None:
            keys, is_missing = statistic.key_of(cells.values), statistic.is_missing(cells.values)
            if has_gaps:
                counted = cells.counted & ~is_missing
                are_missing.value |= cells.counted & is_missing
                keys = counted.select(keys, statistic.highest_key)
                code.store(self._counts + cells.offset * self.size, counted.cast("zext", self._scalar))
            code.store(self._keys + cells.offset * self.size, keys)

        stage.fill(lanes, put)
        self.any_is_missing = are_missing.value.any()

    def at(self, offset: Operand, lanes: int = 0) -> Value:
        return self._stage.code.load(self._keys + offset * self.size, self._scalar, lanes)

    def count_at(self, offset: Operand, lanes: int = 0) -> Value:
        """1 or 0."""
        return self._stage.code.load(self._counts + offset * self.size, self._scalar, lanes)

    def keep(self, offset: Value, result: Value) -> None:
        self._stage.code.store(self.results + offset * self.size, result)

    def write_results(self) -> None:
        code, lanes = self._stage.code, self._lanes
        self._stage.write(lanes, lambda offset, *_: [code.load(self.results + offset * self.size, self._scalar, lanes)])
