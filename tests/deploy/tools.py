import os
import shlex
import subprocess
from pathlib import Path
from unittest import mock

from harness.server import environment
from opserve.settings import Settings
from tests.programs import require

ROOT = Path(__file__).parents[2]


def output_of(program, *arguments, env=None):
    """Run an outside program in the checkout."""
    require(program)
    return subprocess.check_output([program, *arguments], cwd=ROOT, env=environment(env), text=True)


def self_signed(folder):
    """The variables that make a service on loopback speak TLS, with a new certificate in `folder`."""
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    names = ["-subj", "/CN=opserve", "-addext", "subjectAltName=IP:127.0.0.1"]
    output_of("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *names, "-out", certificate, "-keyout", key)
    return {"OPSERVE_TLS_CERT": certificate, "OPSERVE_TLS_KEY": key}


def image(target):
    """The Dockerfile's (instruction, argument) pairs for a stage, after those of the stages that it starts from."""
    stages, current = {}, []
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        instruction, _, argument = line.partition(" ")
        if instruction == "FROM":
            parent, _, name = argument.split()
            current = stages[name] = list(stages.get(parent, []))
        elif instruction.isupper():
            current.append((instruction, argument))
    return stages[target]


def image_environment(target):
    lines = [argument for instruction, argument in image(target) if instruction == "ENV"]
    return dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))


def cache_mount(target):
    """Where a volume must be, for an image with a read-only root to keep its kernels."""
    return os.path.dirname(image_environment(target)["OPSERVE_CACHE_DIR"])


def settings_from(variables):
    """What the service would make of these variables. It only logs names that it does not know, so check those too."""
    ours = {name: value for name, value in variables.items() if name.startswith("OPSERVE_") and value is not None}
    assert set(ours) <= {f"OPSERVE_{name.upper()}" for name in [*Settings.model_fields, "cache_dir"]}
    with mock.patch.dict(os.environ, ours, clear=True):
        return Settings()
