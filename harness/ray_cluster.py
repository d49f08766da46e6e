"""This module runs the app under a real `serve run`, on a Ray cluster of its own."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil

from harness.namespace import require_loopback_only
from harness.server import START_SECONDS, Server, environment, wait_until

# Without these, and the bootstrap file below, Ray's start looks up the node's address and asks cloud metadata servers.
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "TPU_ACCELERATOR_TYPE": "none",
    "TPU_NAME": "none",
    "TPU_TOPOLOGY": "none",
    "TPU_WORKER_ID": "0",
}
URL = "http://127.0.0.1:8000"  # This is Ray Serve's default, which is free in a new namespace.


class Cluster(Server):
    def replicas(self):
        """Return the replicas' processes, from among those that this cluster started."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::ServeReplica"):
                    found.append(process)
        return found


def _kill_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextlib.contextmanager
def running_cluster(*arguments, env=None, cpus=2, gpus=0):
    """Yield a `Cluster` whose replicas are all up. Ray is told that the machine has `cpus` and `gpus`."""
    require_loopback_only()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        own = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_OVERRIDE_RESOURCES": f'{{"CPU": {cpus}, "GPU": {gpus}}}',
        }
        log_path = Path(home, "log")
        command = [Path(sys.executable).with_name("serve"), "run", "opserve.ray_app:build", *arguments]
        with log_path.open("wb") as log:
            process = subprocess.Popen(command, env=environment(env) | OFFLINE | own, stdout=log, stderr=log, cwd=home)
        cluster = Cluster(process, log_path, URL)

        def ready():
            assert process.poll() is None, f"Ray exited with {process.returncode}:\n{cluster.log}"
            return "Application 'default' is ready" in cluster.log and httpx.get(f"{URL}/health").is_success

        try:
            wait_until(ready, START_SECONDS)
            yield cluster
        finally:
            _kill_tree(process)
