"""Calls in forked children, and in threads that outlive the main one."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import os, signal, threading, time
import numpy as np
import opserve_kernels as ok

ok.set_num_threads(3)
x = np.arange(1 << 22, dtype=np.float32).reshape(1, 4, 1024, 1024)

def pools_rightly(k):
    return (ok.max_pool2d(x, k) == x[..., k - 1 :: k, k - 1 :: k]).all()
"""


def output_of(program):
    done = subprocess.run([sys.executable, "-c", PRELUDE + program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_works_whenever_it_was_forked():
    program = """
busy = threading.Thread(target=lambda: [pools_rightly(k) for k in range(3, 9)])  # loads LLVM, compiles, runs
busy.start()
for _ in range(3):
    time.sleep(0.05)
    if not os.fork():
        signal.alarm(60)
        os._exit(0 if pools_rightly(2) else 1)
print(*(os.wait()[1] for _ in range(3)))
"""
    assert output_of(program) == ["0"] * 3


@pytest.mark.parametrize("before", ["", "pools_rightly(4)"], ids=["first call", "later call"])
def test_a_thread_works_after_the_main_one_has_ended(before):
    program = "threading.Thread(target=lambda: (threading.main_thread().join(), print(pools_rightly(2)))).start()"
    assert output_of(f"{before}\n{program}") == ["True"]
