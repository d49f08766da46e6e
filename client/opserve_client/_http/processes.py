"""This module gives each process its own copy of a client's resources."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

_Resources = TypeVar("_Resources")


class PerProcess(Generic[_Resources]):
    """This holds resources that a forked child must make anew, or it would read replies meant for its parent."""

    def __init__(self, first: _Resources, make_for_child: Callable[[], _Resources]) -> None:
        # A child keeps its parent's resources, since closing an event loop's sockets would unregister the parent's too.
        self._by_process = {os.getpid(): first}
        self._make_for_child = make_for_child

    def get(self) -> _Resources:
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, self._make_for_child())  # Another thread may have come first.
        return self._by_process[process]
