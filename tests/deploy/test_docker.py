"""All that can be checked of the images and the compose file without a Docker engine."""

import json
import shlex
import subprocess
import sys
import tomllib

import pytest

from harness.server import environment, running_server, wait_until
from tests.deploy.tools import ROOT, cache_mount, image, image_environment, output_of, self_signed, settings_from

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
targets = pytest.mark.parametrize("target", ["cpu", "gpu"])


def copies(target):
    """Each file or folder that a stage takes from the build context, and where it goes."""
    lines = [argument.split() for name, argument in image(target) if name == "COPY" and "--from" not in argument]
    return {source: line[-1] for line in lines for source in line[:-1] if not source.startswith("--")}


@targets
def test_the_build_context_holds_what_the_wheel_needs(target):
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    built = copies(f"build-{target}")
    assert allowed == {*built, *copies(target)}
    assert all((ROOT / source).exists() for source in allowed)
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", PROJECT["project"]["readme"], *(package.split("/")[0] for package in packages)}
    assert needed <= set(built)


@targets
def test_the_image_serves_as_a_numbered_user_on_its_exposed_port(target):
    last, settings = dict(image(target)), settings_from(image_environment(target))
    assert int(last["USER"].split(":")[0]) > 0
    assert (settings.host, settings.port) == ("0.0.0.0", int(last["EXPOSE"]))
    assert json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"]) == [*PROJECT["project"]["scripts"], "serve"]
    assert shlex.split(last["COPY"])[0] == f"--from=build-{target}"


def health_check(server, **variables):
    """The image's own command, with its script read from where the image copies it from."""
    _, *arguments, script = json.loads(dict(image("cpu"))["HEALTHCHECK"].partition("CMD")[2])
    (source,) = [source for source, destination in copies("cpu").items() if destination == script]
    env = environment({"OPSERVE_PORT": server.url.rpartition(":")[2], **variables})
    return subprocess.run([sys.executable, *arguments, ROOT / source], env=env, capture_output=True, text=True)


def test_the_health_command_follows_the_service():
    with running_server("--cpu-backend", "numpy", "--shutdown-delay", "300") as server:
        assert health_check(server).returncode == 0
        server.process.terminate()
        wait_until(lambda: health_check(server).returncode == 1)
        assert "not ready: 503" in health_check(server).stderr
    gone = health_check(server)
    assert (gone.returncode, gone.stderr.startswith("no answer")) == (1, True)


def test_the_health_command_works_behind_tls_and_a_key(tmp_path):
    files = self_signed(tmp_path)
    with running_server("--cpu-backend", "numpy", "--api-key", "sesame", env=files) as server:
        assert health_check(server, **files).returncode == 0


def compose(*options, key=None):
    env = {"CUDA": ""} | ({} if key is None else {"OPSERVE_API_KEY": key})
    return json.loads(output_of("docker-compose", *options, "config", "--format", "json", env=env))["services"]


def test_compose_asks_for_no_gpu_and_no_key_by_default():
    (service,) = compose().values()
    assert service["build"]["target"] == "cpu"
    assert "deploy" not in service
    assert settings_from(service["environment"]).api_key == ()


def test_compose_passes_an_empty_key_on_to_stop_the_start():
    for service in compose("--profile", "gpu", key="").values():
        with pytest.raises(ValueError, match="the key is empty"):
            settings_from(service["environment"])


@pytest.mark.parametrize(("name", "target"), [("opserve", "cpu"), ("opserve-gpu", "gpu")])
def test_compose_services_are_private_and_get_time_to_drain(name, target):
    service = compose("--profile", "gpu", key="sesame")[name]
    settings = settings_from(image_environment(service["build"]["target"]) | service["environment"])
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", settings.port)]
    assert [key.get_secret_value() for key in settings.api_key] == ["sesame"]
    assert int(service["stop_grace_period"].removesuffix("s")) > settings.shutdown_delay + settings.shutdown_timeout
    assert (service["build"]["target"], service["read_only"], service["restart"]) == (target, True, "unless-stopped")
    assert [(volume["type"], volume["target"]) for volume in service["volumes"]] == [("volume", cache_mount(target))]
    if target == "gpu":
        (device,) = service["deploy"]["resources"]["reservations"]["devices"]
        assert (device["driver"], device["capabilities"], settings.default_device) == ("nvidia", ["gpu"], "cuda")
        assert service["build"]["args"]["CUDA"] in PROJECT["project"]["optional-dependencies"]
