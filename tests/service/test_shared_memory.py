"""Tensors in shared memory, through unmodified tritonclient and through the SDK."""

import asyncio
import contextlib
import mmap
import multiprocessing
import os
import pickle
import secrets
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import shared_memory as triton_memory

import opserve_kernels as ok
from harness.calls import header, http_client, sample
from harness.server import environment, running_server, wait_until
from opserve_client import AsyncClient, Client, InvalidArgumentError, OpserveError
from tests.compare import assert_identical
from tests.programs import require

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

FOLDER, ROOT = Path("/dev/shm"), "/v2/systemsharedmemory"
X = sample((2, 16, 128, 128))


@pytest.fixture(scope="module")
def sharing():
    flags = "--allow-shared-memory --max-shared-regions 32 --max-shared-bytes 200MiB --max-body-bytes 12MiB"
    with running_server(*flags.split()) as server:
        yield server


@pytest.fixture
def url(sharing):
    yield sharing.url
    http_client.post(f"{sharing.url}{ROOT}/unregister").raise_for_status()


@pytest.fixture
def ops(url):
    with Client(url, shared_memory=True) as client:
        yield client


@pytest.fixture
def new_path():
    paths = []
    yield lambda: paths.append(FOLDER / f"test-{secrets.token_hex(8)}") or paths[-1]
    for path in paths:
        path.unlink(missing_ok=True)


def register(url, name, key, byte_size, headers=None, **more):
    body = {"key": key, "byte_size": byte_size, **more}
    return http_client.post(f"{url}{ROOT}/region/{name}/register", json=body, headers=headers)


@pytest.fixture
def region(url, new_path):
    """Registers a new file as "r", and gives its path and its bytes."""

    def make(nbytes):
        (path := new_path()).write_bytes(bytes(nbytes))
        register(url, "r", path.name, nbytes).raise_for_status()
        with path.open("r+b") as file:
            return path, np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)

    return make


def registered(url):
    return http_client.get(f"{url}{ROOT}/status").json()


def place(offset, nbytes, region="r"):
    return {"region": region, "offset": offset, "nbytes": nbytes}


def assert_refused(reply, status, cause):
    assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text


@pytest.mark.parametrize("skipped", [0, 4099])
def test_tritonclient(url, new_path, skipped):
    output, indices = ok.max_pool2d(X, 3, 2, 1, return_indices=True)
    starts = np.cumsum([0, X.nbytes, output.nbytes, indices.nbytes]).tolist()
    key = f"/{new_path().name}"
    handle = triton_memory.create_shared_memory_region("all", key, skipped + starts[3])
    triton_memory.set_shared_memory_region(handle, [X], offset=skipped)
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        assert "system_shared_memory" in client.get_server_metadata()["extensions"]
        client.register_system_shared_memory("all", key, starts[3], offset=skipped)
        status = [{"name": "all", "key": key, "offset": skipped, "byte_size": starts[3]}]
        assert client.get_system_shared_memory_status() == client.get_system_shared_memory_status("all") == status
        tensors = [
            triton.InferInput("input", X.shape, "FP32"),
            *map(triton.InferRequestedOutput, ("output", "indices")),
        ]
        for tensor, start, end in zip(tensors, starts, starts[1:], strict=False):
            tensor.set_shared_memory("all", end - start, start)
        window = {"kernel_size": 3, "stride": 2, "padding": 1}
        result = client.infer("maxpool2d", tensors[:1], outputs=tensors[1:], parameters=window)
        assert result.get_output("indices")["shape"] == list(indices.shape)
        for want, start in ((output, starts[1]), (indices, starts[2])):
            got = triton_memory.get_contents_as_numpy(handle, want.dtype, want.shape, offset=skipped + start).copy()
            assert_identical(got, want)

        tensors[2].set_shared_memory("all", indices.nbytes, starts[1] + 8)
        with pytest.raises(triton.InferenceServerException, match="indices overlaps output"):
            client.infer("maxpool2d", tensors[:1], outputs=tensors[1:], parameters=window)
        tensors[2].set_shared_memory("all", 8, starts[2])
        with pytest.raises(triton.InferenceServerException, match=f"needs {indices.nbytes} bytes"):
            client.infer("maxpool2d", tensors[:1], outputs=tensors[1:], parameters=window)
        assert_identical(client.infer("maxpool2d", tensors[:1], parameters=window).as_numpy("output"), output)
        client.unregister_system_shared_memory("all")
        with pytest.raises(triton.InferenceServerException, match="no region 'all'"):
            client.infer("maxpool2d", tensors[:1], parameters=window)
    triton_memory.destroy_shared_memory_region(handle)


@pytest.mark.parametrize("view", [np.asarray, lambda x: x[:, ::-2, 1:], np.asfortranarray, lambda x: x[:0], np.bool_])
@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
def test_the_sdk_gives_the_usual_answers(ops, view, layout):
    x, window = view(X), {"return_indices": True, "output_layout": layout}
    for got, want in zip(ops.max_pool2d(x, 2, **window), ok.max_pool2d(x, 2, **window), strict=True):
        assert_identical(got, want)
        assert got.flags.writeable and (got.strides == want.strides or not got.size)


def test_tensors_stay_off_the_socket_in_pipelines_and_pieces_too(url):
    totals, weight = [], sample((16, 1, 3, 3))

    def chain(ops, x):
        return ops.max_unpool2d(*ops.max_pool2d(ops.depthwise_conv2d(x, weight), 2, return_indices=True), 2)

    with Client(url, shared_memory=True, progress=lambda _, done, total: totals.append(total)) as ops:
        steps = ops.pipeline()
        assert_identical(steps.run(chain(steps, X)), chain(ok, X))
        assert 0 < max(totals) < 2000
        past_the_body_limit = sample((8, 16, 200, 200))
        assert_identical(chain(ops, past_the_body_limit), chain(ok, past_the_body_limit))
        with pytest.raises(InvalidArgumentError, match="more than half"):
            ops.max_pool2d(X, 2, padding=2)


def test_results_stay_valid_however_many_are_held(url, ops):
    held = [ops.max_pool2d(X + number, 1)[1:] for number in range(40)]
    assert len(registered(url)) < 20
    ops.close()
    assert registered(url) == []
    for number, result in enumerate(held):
        assert_identical(result, X[1:] + number)


def test_regions_are_reused_and_have_no_names(url, ops):
    ops = pickle.loads(pickle.dumps(ops))
    for _ in range(10):
        ops.max_pool2d(X, 1)
    assert [(FOLDER / entry["key"]).exists() for entry in registered(url)] == [False, False]


def test_idle_clients_make_way_and_are_served_again(url, region):
    region(64)
    x = sample((1, 8, 8))
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(url, shared_memory=True)) for _ in range(20)]
        for client in (*clients, clients[0]):
            assert_identical(client.max_pool2d(x, 1), x)
        assert http_client.get(f"{url}{ROOT}/region/r/status").status_code == 200  # only the SDK registers anew


def test_many_gathered_calls(url):
    async def pool_all():
        async with AsyncClient(url, shared_memory=True) as ops:
            return await asyncio.gather(*(ops.max_pool2d(X + number, 2) for number in range(60)))

    for number, result in enumerate(asyncio.run(pool_all())):
        assert_identical(result, ok.max_pool2d(X, 2) + number)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_keeps_its_results_and_has_its_own_regions(ops):
    held, fork = [ops.max_pool2d(X, 1)], multiprocessing.get_context("fork")
    parent_has_moved_on = fork.Event()

    def in_child():
        parent_has_moved_on.wait()
        assert_identical(ops.max_pool2d(X + 2, 1), X + 2)
        assert_identical(held[0], X)

    (child := fork.Process(target=in_child)).start()
    held.clear()
    later = [ops.max_pool2d(X + 1, 1) for _ in range(3)]
    parent_has_moved_on.set()
    child.join()
    assert child.exitcode == 0
    assert_identical(later[0], X + 1)


def test_a_killed_client_leaves_nothing(sharing, url):
    script = f"""import numpy as np, opserve_client
ops = opserve_client.Client({url!r}, shared_memory=True)
held = ops.max_pool1d(np.ones(1 << 20), 1)
print(flush=True), input()"""
    before = set(FOLDER.glob("opserve-*"))
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        assert len(registered(url)) == 2
        client.kill()
    wait_until(lambda: "/dev/shm/" not in Path(f"/proc/{sharing.process.pid}/maps").read_text())
    assert set(FOLDER.glob("opserve-*")) <= before


def test_a_client_that_is_killed_while_it_registers_leaves_nothing(url):
    script = """import httpx, numpy as np, opserve_client, os
def die(request):
    print(request.url.path.split("/")[-2], flush=True)
    os.kill(os.getpid(), 9)
opserve_client.Client(shared_memory=True, transport=httpx.MockTransport(die)).max_pool1d(np.ones(4), 1)"""
    name = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip()
    assert name.startswith("opserve-sdk-")
    wait_until(lambda: not (FOLDER / name).exists())


def test_a_server_that_has_lost_the_regions_is_noticed(url, ops):
    held = ops.max_pool2d(X, 1)
    http_client.post(f"{url}{ROOT}/unregister")  # as after a restart
    assert_identical(ops.max_pool2d(X + 1, 1), X + 1)
    assert_identical(held, X)


def test_a_full_folder_is_a_clear_error(url):
    require("unshare", "mount")
    script = f"""import numpy as np, opserve_client
opserve_client.Client({url!r}, shared_memory=True).max_pool1d(np.ones(1 << 20), 1)"""
    small_folder = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && "$@"',
    ]
    done = subprocess.run([*small_folder, "-", sys.executable, "-c", script], env=environment(), capture_output=True)
    if done.stderr.startswith((b"unshare:", b"mount:")):
        pytest.skip("this system allows no user namespaces")
    assert b"/dev/shm cannot hold" in done.stderr and done.returncode == 1


def test_it_is_off_by_default(server_url):
    assert "system_shared_memory" not in http_client.get(f"{server_url}/v2").json()["extensions"]
    with pytest.raises(OpserveError, match="--allow-shared-memory"):
        Client(server_url, shared_memory=True).max_pool2d(X, 2)
    request = {"input": header((1, 1), data=place(0, 4)), "kernel_size": 1}
    assert_refused(http_client.post(f"{server_url}/maxpool1d", json=request), 422, "--allow-shared-memory")


def test_it_needs_the_key_and_a_peer_on_loopback():
    from fastapi.testclient import TestClient

    from opserve.http.app import create_app
    from opserve.settings import Settings

    app, key = (
        create_app(Settings(allow_shared_memory=True, api_key="k", cpu_backend="numpy")),
        {"Authorization": "Bearer k"},
    )
    request = {"input": header((1, 1), data=place(0, 4)), "kernel_size": 1}
    with TestClient(app, client=("192.0.2.1", 1)) as far:
        near = TestClient(app, client=("::ffff:127.0.0.1", 1))
        assert [near.get(f"{ROOT}/status", headers=headers).status_code for headers in ({}, key)] == [401, 200]
        for relayed in ("X-Forwarded-For", "Origin"):
            assert near.get(f"{ROOT}/status", headers=key | {relayed: "any"}).status_code == 403
        for path in (f"{ROOT}/unregister", f"{ROOT}/region/r/register", "/maxpool1d"):
            assert_refused(far.post(path, json=request, headers=key), 403, "loopback")


def test_a_key_is_one_plain_name_of_an_ordinary_file(url, new_path, tmp_path):
    (outside := tmp_path / "file").write_bytes(bytes(64))
    (link := new_path()).symlink_to(outside)
    (first := new_path()).write_bytes(bytes(64))
    os.link(first, second := new_path())
    os.mkfifo(pipe := new_path())
    for key in (str(outside), f"../..{outside}", f"//{first.name}", "..", "", "a\0", link.name, second.name, pipe.name):
        reply = register(url, "r", key, 64)
        assert (reply.status_code, reply.json()["field"]) == (422, "key"), key
    assert registered(url) == []


def test_a_misplaced_or_misspelt_field_of_a_region_is_refused(url):
    root = f"{url}/v2/systemsharedmemory"
    misspelt = http_client.post(f"{root}/region/r/register", json={"key": "k", "ofset": 64, "byte_size": 64})
    assert misspelt.status_code == 422 and "did you mean 'offset'" in misspelt.text
    would_forget_all = http_client.post(f"{root}/unregister?name=r")
    assert would_forget_all.status_code == 422 and "in the path" in would_forget_all.text


def test_regions_are_limited(url, new_path):
    with (path := new_path()).open("wb") as file:
        file.truncate(1 << 30)
    assert_refused(register(url, "r", path.name, 8, offset=(1 << 30) - 7), 422, "pass the end")
    assert_refused(register(url, "r", path.name, 201 << 20), 413, "--max-shared-bytes")
    for name in range(32):
        register(url, name, path.name, 8).raise_for_status()
    assert_refused(register(url, 0, path.name, 8), 422, "already registered")
    assert_refused(register(url, "more", path.name, 8), 413, "--max-shared-regions")


@pytest.mark.parametrize(
    ("data", "results_in", "cause"),
    [
        (place(200, 64), place(0, 64), "pass the end"),
        (place(0, 64), place(2**62, 64), "pass the end"),
        (place(0, 60), place(64, 64), "needs 64"),
        (place(0, 64), place(64, 32), "the results need 64"),
        (place(0, 64), place(63, 64), "overlaps input"),
        (place(0, 64), place(0, 64, "same file"), "overlaps input"),
        (place(-1, 64), None, "greater than or equal to 0"),
        (place(0, 64, "other"), None, "no region 'other'"),
    ],
)
def test_ranges_are_checked(url, region, data, results_in, cause):
    path, _ = region(256)
    register(url, "same file", path.name, 128, offset=32).raise_for_status()
    request = {"input": header((1, 16), data=data), "kernel_size": 1, "results_in": results_in}
    assert_refused(http_client.post(f"{url}/avgpool1d", json=request), 422, cause)


@contextlib.contextmanager
def repeating(action):
    done = threading.Event()

    def repeat():
        while not done.is_set():
            action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("route", ["maxunpool1d", "maxunpool1d_backward", "maxpool1d_backward"])
def test_indices_that_change_under_a_kernel_stay_inside_its_tensors(url, region, route):
    cells = 1 << 19
    _, memory = region(16 * cells + 8192)
    indices, good = memory[: 8 * cells].view(np.int64), np.arange(cells)
    request = {
        "input" if route == "maxunpool1d" else "grad_output": header((1, cells), data=place(8 * cells, 4 * cells)),
        "indices": header((1, cells), "int64", data=place(0, 8 * cells)),
        "results_in": place(12 * cells + 4096, 4 * cells),
    }
    request |= {
        "maxunpool1d": {"kernel_size": 1},
        "maxpool1d_backward": {"kernel_size": 1, "input_shape": [1, cells]},
    }.get(route, {})
    memory[8 * cells : 12 * cells].view(np.float32)[:] = 1
    with repeating(lambda: [np.copyto(indices, values) for values in (good, cells, good, -1, good, 1 << 40)]):
        statuses = {http_client.post(f"{url}/{route}", json=request).status_code for _ in range(40)}
    assert statuses <= {200, 422}
    assert not memory[12 * cells :][:4096].any() and not memory[-4096:].any()


def test_a_file_that_shrinks_under_a_kernel_fails_only_that_call(url, region, background):
    side = 2048
    path, _ = region(8 * side**2)
    request = {
        "input": header((side, side), data=place(0, 4 * side**2)),
        "weight": header((1, 1, 41, 41), data=[1] * 41**2),
        "results_in": place(4 * side**2, 4 * side**2),
    }
    call = background(http_client.post, f"{url}/depthwise_conv2d", json=request)
    wait_until(lambda: call.done() or 'requests{device="cpu"} 1' in http_client.get(f"{url}/metrics").text)
    os.truncate(path, 0)
    assert call.result().status_code in (200, 422)  # 200 if the kernel was quicker
    assert_refused(http_client.post(f"{url}/depthwise_conv2d", json=request), 422, "has shrunk")
    assert http_client.get(f"{url}/health").status_code == 200


def test_lost_pages_are_survived_only_in_watched_mappings(tmp_path):
    script = """import mmap, numpy as np, tempfile
from opserve.engine import lost_pages
lost_pages.install_handler()
file = tempfile.TemporaryFile()
file.truncate(8192)
watched, other = (np.frombuffer(mmap.mmap(file.fileno(), 8192), np.uint8) for _ in range(2))
watch = lost_pages.watch(watched.ctypes.data, 8192)
file.truncate(0)
print(watched.sum(), watch.is_lost, flush=True)
other.sum()"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("0 1\n", -7)
