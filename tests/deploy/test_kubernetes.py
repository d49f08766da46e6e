"""The manifests as kustomize builds them, against the API's schemas and the real service."""

import copy

import httpx
import kubernetes_validate
import pytest
import yaml
from pydantic import ByteSize, TypeAdapter

from opserve_kernels.runtime.disk_cache import MOST_BYTES
from tests.deploy.tools import cache_mount, image_environment, output_of, settings_from


@pytest.fixture(scope="module", params=["base", "gpu"])
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def objects(variant):
    return {item["kind"]: item for item in yaml.safe_load_all(output_of("kubectl", "kustomize", f"deploy/{variant}"))}


@pytest.fixture
def pod(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


@pytest.fixture
def container(pod):
    (container,) = pod["containers"]
    return container


@pytest.fixture
def settings(container):
    variables = {entry["name"]: entry.get("value", "from-a-secret") for entry in container["env"]}
    return settings_from(image_environment(container["image"].removeprefix("opserve:")) | variables)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_passes_the_strict_schema(objects, version):
    assert set(objects) == {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}
    for item in objects.values():
        assert kubernetes_validate.validate(item, version, strict=True) == version
    misspelt = copy.deepcopy(objects["Deployment"])
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]["period"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_objects_find_each_other(objects, pod, container, settings):
    deployment, service = objects["Deployment"], objects["Service"]["spec"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert service["selector"] == objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert container["ports"] == [{"name": service["ports"][0]["targetPort"], "containerPort": settings.port}]
    assert pod["enableServiceLinks"] is False  # they would overwrite OPSERVE_PORT


def test_a_pod_does_not_start_without_the_secret(container):
    (key,) = [entry for entry in container["env"] if entry["name"] == "OPSERVE_API_KEY"]
    assert key["valueFrom"] == {"secretKeyRef": {"name": "opserve", "key": "api-key"}}


def test_the_probes_answer(container, server_url):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["port"] == container["ports"][0]["name"]
        assert httpx.get(server_url + container[probe]["httpGet"]["path"], timeout=60).status_code == 200


def test_a_pod_leaves_the_service_before_it_stops_and_stops_before_it_is_killed(pod, container, settings):
    readiness = container["readinessProbe"]
    assert readiness["periodSeconds"] * readiness["failureThreshold"] < settings.shutdown_delay
    assert settings.shutdown_delay + settings.shutdown_timeout < pod["terminationGracePeriodSeconds"]


def test_the_limits_fit_the_settings(variant, container, settings):
    limits = container["resources"]["limits"]
    memory = TypeAdapter(ByteSize).validate_python(f"{limits['memory']}B")
    assert memory >= 2 * max(settings.max_inflight_bytes, settings.max_body_bytes + settings.max_output_bytes)
    want = {"base": ("opserve:cpu", None, "auto"), "gpu": ("opserve:gpu", 1, "cuda")}[variant]
    assert (container["image"], limits.get("nvidia.com/gpu"), settings.default_device) == want


def test_compiled_kernels_have_a_volume_with_room_for_them(pod, container):
    (volume,), (mount,) = pod["volumes"], container["volumeMounts"]
    assert mount == {"name": volume["name"], "mountPath": cache_mount(container["image"].removeprefix("opserve:"))}
    assert TypeAdapter(ByteSize).validate_python(volume["emptyDir"]["sizeLimit"] + "B") > MOST_BYTES
