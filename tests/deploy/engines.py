"""Building and running the Dockerfile: with Docker, or where there is none with buildah, which needs no registry."""

import json
import shutil
import ssl
import subprocess

from tests.deploy.tools import ROOT, output_of
from tests.programs import require

BASE = "python:3.11-slim"


class Docker:
    def build(self, target):
        output_of("docker", "build", "--target", target, "--tag", tag := f"opserve-test:{target}", ".")
        return tag

    def configuration(self, image):
        return json.loads(output_of("docker", "image", "inspect", image))[0]["Config"]

    def command(self, image, arguments, variables):
        """It shares the host's network, as buildah's does."""
        options = ["--rm", "--read-only", "--network=host", f"--entrypoint={arguments[0]}"]
        return ["docker", "run", *options, *(f"--env={pair}" for pair in variables), image, *arguments[1:]]

    def process_to_signal(self, launcher):
        return launcher  # which passes signals on

    def close(self):
        pass


class Buildah:
    """As root on Debian. Its base image is a stand-in: a minimal Debian with the same Python."""

    def __init__(self, folder):
        require("buildah", "debootstrap")
        self._folder = folder
        self._buildah = ["buildah", "--storage-driver=vfs", f"--root={folder}/storage", f"--runroot={folder}/run"]
        system = folder / "system"
        packages = "--include=python3,python3-venv,python-is-python3"
        output_of("debootstrap", "--variant=minbase", packages, "bookworm", system)
        shutil.copy(ssl.get_default_verify_paths().cafile, system / "etc/trusted.pem")  # pip trusts what the host does
        container = self._run("from", "scratch")
        self._run("add", "--quiet", container, system, "/")
        variables = "PIP_CERT=/etc/trusted.pem", "PATH=/usr/local/bin:/usr/bin:/bin"
        self._run("config", *(f"--env={pair}" for pair in variables), container)
        self._run("commit", "--quiet", "--rm", "--format=docker", container, f"localhost/{BASE}")

    def _run(self, *arguments):
        return output_of(*self._buildah, *arguments).strip()

    def build(self, target):
        options = ["--isolation=chroot", "--pull-never", "--format=docker", f"--target={target}"]
        self._run("build", *options, "--tag", tag := f"opserve-test:{target}", ROOT)
        return self._run("from", "--pull-never", tag)

    def configuration(self, container):
        return json.loads(self._run("inspect", container))["Docker"]["config"]

    def command(self, container, arguments, variables):
        options = ["--isolation=chroot", *(f"--env={pair}" for pair in variables)]
        return [*self._buildah, "run", *options, container, "--", *arguments]

    def process_to_signal(self, launcher):
        return next(child for child in launcher.children(recursive=True) if child.name() == "opserve")

    def close(self):
        shutil.rmtree(self._folder)


def available_engine(folder):
    has_docker = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0
    return Docker() if has_docker else Buildah(folder)
