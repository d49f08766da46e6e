"""An executor runs a graph whole, on arrays that are in memory. The kernels have one, and so has the SDK."""

from abc import ABC, abstractmethod

from opserve_core.graph import Graph

from .pieces import Arrays
from .progress import Progress
from .splitters.base import Size


class TooLarge(Exception):
    """A graph is past one of its executor's limits. Its cause, if it has one, is the executor's own error."""


class Executor(ABC):
    """The driver gives an executor one piece after another, from a few threads at once."""

    @abstractmethod
    def run(self, graph: Graph, arrays: Arrays, progress: Progress) -> Arrays:
        """Return the graph's outputs by name, or raise `TooLarge` where smaller pieces may help."""

    def exceeded_limit(self, size: Size, surely: bool = False) -> str | None:
        """Say which limit a piece of this size is likely to pass, or with `surely` which it must pass."""
        return None

    def refresh_limits(self) -> None:  # noqa: B027 (an executor with no limits has nothing to do)
        """Find out what the limits are now. It is called after a piece was too large."""
