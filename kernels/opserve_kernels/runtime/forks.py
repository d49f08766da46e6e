"""This module makes locks that survive `fork`."""

import os
import threading


def lock_held_across_fork() -> "threading.RLock":
    """Return a lock that a fork waits for, so a child never starts with it held, or with its data half changed.

    It lives as long as the process, so make one for a module and not for an object.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# This lock guards bookkeeping that takes microseconds. Nothing that holds it waits for another lock.
bookkeeping = lock_held_across_fork()
# This one guards compiling, freeing kernels and loading a compiler. A fork takes it first, as hooks run in reverse.
compiling = lock_held_across_fork()
