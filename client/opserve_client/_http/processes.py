"""What a client holds in each process."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

_Resources = TypeVar("_Resources")


class PerProcess(Generic[_Resources]):
    """What a forked child must make anew, or it would read replies that are meant for its parent."""

    def __init__(self, first: _Resources, make_for_child: Callable[[], _Resources]) -> None:
        # A parent's are kept, since closing an event loop's sockets in the child would unregister them in the parent.
        self._by_process = {os.getpid(): first}
        self._make_for_child = make_for_child

    def get(self) -> _Resources:
        process = os.getpid()
        return self._by_process.get(process) or self._by_process.setdefault(process, self._make_for_child())
