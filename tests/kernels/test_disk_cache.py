"""Compiled kernels on disk: when they are used, and when they must not be."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import opserve_kernels
from harness.server import environment
from opserve_kernels.cuda.source import compile_variant
from opserve_kernels.cuda.variants import CudaVariant
from opserve_kernels.runtime import disk_cache
from opserve_kernels.runtime.disk_cache import stored_or_compiled
from tests.kernels.cuda.requirements import real_cupy

# Prints how many kernels LLVM compiled, then a digest of the results.
CALLS = """
import hashlib, llvmlite.binding as llvm, numpy as np, opserve_kernels as ops
compiled, emit_object = [], llvm.TargetMachine.emit_object
llvm.TargetMachine.emit_object = lambda *arguments: compiled.append(1) or emit_object(*arguments)
x = np.random.default_rng(0).random((1, 2, 96, 96), np.float32)
results = [ops.max_pool2d(x, 2)]
"""
MORE_CALLS = """
results += [ops.avg_pool2d(x, 31, 1), ops.depthwise_conv2d(x, x[0, :, None, :3, :3])]
results += [ops.max_unpool2d(*ops.max_pool2d(x, 2, return_indices=True), 2)]
"""
REPORT = "print(len(compiled), hashlib.sha256(b''.join(result.tobytes() for result in results)).hexdigest())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSERVE_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def run_calls(calls=CALLS, **variables):
    printed = subprocess.check_output([sys.executable, "-c", calls + REPORT], env=environment(variables), text=True)
    compiled, digest = printed.split()
    return int(compiled), digest


def code_for(key, if_compiled):
    return stored_or_compiled(key, lambda: if_compiled)


def test_a_second_process_compiles_nothing_and_gives_the_same_bits(folder):
    compiled, digest = run_calls(CALLS + MORE_CALLS)
    assert compiled == len(list(folder.iterdir())) >= 4
    assert run_calls(CALLS + MORE_CALLS) == (0, digest)


def test_other_source_or_another_processor_compiles_again(folder, tmp_path):
    copy = shutil.copytree(Path(opserve_kernels.__file__).parent, tmp_path / "copy" / "opserve_kernels")
    calls = f"import sys; sys.path.insert(0, {str(copy.parent)!r})" + CALLS
    first = run_calls(calls)
    with (copy / "cpu" / "jit" / "code.py").open("a") as source:
        source.write("# changed\n")
    assert run_calls(calls) == first
    if os.uname().machine == "x86_64":
        assert run_calls(calls, OPSERVE_CPU_TARGET="x86-64-v2")[0] > 0


def test_code_that_may_hold_addresses_is_never_stored(folder):
    _, free = opserve_kernels.api.compile_native(lambda code: None, argument_count=0)
    free()
    assert not folder.exists()


def test_cuda_code_is_stored_for_its_source_and_architecture(folder, monkeypatch):
    cupy, compiled = real_cupy(), []

    def compile_using_nvrtc(*_, **__):
        compiled.append(b"code %d" % len(compiled))
        return compiled[-1], None

    def code(architecture, lanes):
        monkeypatch.setattr(cupy.cuda.compiler, "_get_arch_for_options_for_nvrtc", lambda _: architecture)
        return compile_variant(cupy, CudaVariant("entry.cu", (("LANES", lanes),)))

    monkeypatch.setattr(cupy.cuda.compiler, "compile_using_nvrtc", compile_using_nvrtc)
    codes = [code("sm_90", 1), code("sm_80", 1), code("sm_90", 2), code("sm_90", 1)]
    assert codes == [b"code 0", b"code 1", b"code 2", b"code 0"]


def test_only_the_owner_can_write_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        code_for("a", b"code")
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
        lambda entry: entry.write_bytes(entry.read_bytes().replace(b"old", b"odd")),
        lambda entry: entry.chmod(0o666),
    ],
    ids=["empty", "cut short", "changed", "open to others"],
)
def test_a_spoilt_entry_is_replaced(folder, spoil):
    code_for("a", b"old")
    spoil(*folder.iterdir())
    assert [code_for("a", b"new"), code_for("a", b"newer")] == [b"new", b"new"]


def test_an_entry_under_another_name_is_not_used(folder):
    code_for("a", b"for a")
    (first,) = folder.iterdir()
    code_for("b", b"for b")
    first.replace(*set(folder.iterdir()) - {first})
    assert code_for("b", b"new") == b"new"


@pytest.mark.parametrize("writer", ["group", "everyone", "another owner"])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(folder, monkeypatch, writer):
    code_for("a", b"old")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    if writer == "another owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        folder.chmod(0o770 if writer == "group" else 0o707)
    assert [code_for("a", b"new"), code_for("b", b"new")] == [b"new", b"new"]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["off", "file", "file/below", "~no-such-user/kernels"])
def test_with_no_folder_everything_is_compiled_and_nothing_is_written(tmp_path, monkeypatch, name):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSERVE_CACHE_DIR", name)
    assert [code_for("a", b"old"), code_for("a", b"new")] == [b"old", b"new"]
    assert os.listdir() == ["file"]


def test_a_folder_that_cannot_be_written_still_serves(folder, monkeypatch):
    def refuse(*_):
        raise OSError("read-only file system")

    code_for("a", b"old")
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(os, "open", refuse)
    assert [code_for("a", b"new"), code_for("b", b"old"), code_for("b", b"new")] == [b"old", b"old", b"new"]


@pytest.mark.skipif(sys.platform != "linux", reason="each system has its own place")
def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("OPSERVE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code_for("a", b"code")
    assert len(list((tmp_path / "opserve").iterdir())) == 1


def test_the_least_recently_used_make_way_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 16 * 3500)
    code_for("in use", b"old")
    for digit in "0123456789abcdef":
        (folder / f"{digit}.txt").write_bytes(bytes(4000))
    for key in range(200):
        for path in folder.iterdir():  # a second passes
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert code_for("in use", b"new") == b"old"
        code_for(key, bytes(1000))
    code_for("too large", bytes(disk_cache.MOST_BYTES))
    kept_bytes = sum(path.stat().st_size for path in folder.glob(f"*{disk_cache.SUFFIX}"))
    assert disk_cache.MOST_BYTES / 2 < kept_bytes <= disk_cache.MOST_BYTES
    assert len(list(folder.glob("*.txt"))) == 16


def test_writers_at_once_each_get_their_own_whole_code(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 16 * 120_000)  # so they also remove each other's entries
    keys = [key for key in range(40) for _ in range(4)] * 3
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda key: code_for(key, bytes([key]) * 50_000) == bytes([key]) * 50_000, keys))
