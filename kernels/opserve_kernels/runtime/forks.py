"""Locks that survive `fork`."""

import os
import threading


def lock_held_across_fork() -> "threading.RLock":
    """A fork waits for whoever holds it, so a child never starts with it taken, or with what it guards half changed.

    It lives as long as the process, so make one for a module and not for an object.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# For bookkeeping that takes microseconds. Nothing that holds it waits for another lock.
bookkeeping = lock_held_across_fork()
# For compiling, freeing kernels and loading a compiler. A fork takes this one first: hooks run in reverse order.
compiling = lock_held_across_fork()
