"""This module declares every setting. Each is a flag of `opserve serve` and an OPSERVE_* variable."""

import logging
import os
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, ByteSize, Field, FilePath, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from opserve_core.limits import flag as flag

PREFIX = "OPSERVE_"
# The SDK and the kernels read these, and they often share an environment with the service.
_OTHER_VARIABLES = ("OPSERVE_URL", "OPSERVE_CACHE_DIR", "OPSERVE_CPU_TARGET")

log = logging.getLogger(__name__)


def variable(setting: str) -> str:
    """Return the name of a setting's environment variable."""
    return PREFIX + setting.upper()


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _entries(value: object) -> list[str] | None:
    """Split a text, or each of a list of texts, at its commas. Return None for any other value."""
    given = [value] if isinstance(value, str) else value
    if not given or not isinstance(given, list | tuple) or not all(isinstance(text, str) for text in given):
        return None
    return [entry.strip() for text in given for entry in text.split(",") if entry.strip()]


def _origin(text: str) -> str:
    """Return the origin of a page's URL, written as a browser writes it."""
    if text == "*":
        return text
    url = urlsplit(text.lower())
    if not (url.scheme and url.hostname) or "*" in url.netloc or url.username:
        raise ValueError("give a scheme and a host, such as https://app.example.com, or * for every origin")
    default_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(default_port)}"


Size = Annotated[ByteSize, Field(gt=0, validate_default=True)]
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Timeout = Annotated[Seconds, Field(gt=0)]


class Settings(BaseSettings):
    # An error's text would otherwise show the values that were given, and the API key is one of them.
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True)

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    api_key: Annotated[tuple[SecretStr, ...], NoDecode] = Field(
        default=(), description="Require this bearer key. For several, repeat the flag or separate them with commas."
    )
    tls_cert: FilePath | None = Field(default=None, description="Serve HTTPS with this PEM certificate chain.")
    tls_key: FilePath | None = Field(
        default=None, description="The certificate's private key, unless its file holds it."
    )

    cors_origin: Annotated[tuple[str, ...], NoDecode] = Field(
        default=(),
        description="An origin whose pages may call, such as https://app.example.com. Repeat it for several.",
    )
    forwarded_header: Annotated[str, BeforeValidator(_lower)] = Field(
        default="x-forwarded-for",
        pattern=r"^[a-z0-9_-]+$",
        description="The header in which your proxy gives the client's address, such as X-Real-IP or Forwarded.",
    )
    allow_shared_memory: bool = Field(
        default=False, description="Clients on this machine may pass tensors in shared memory."
    )

    default_device: str = Field(
        default="auto", description="Where requests that name no device run: auto, cpu, cuda, cuda:N."
    )
    cpu_backend: Annotated[Literal["llvm", "numpy"], BeforeValidator(_lower)] = Field(
        default="llvm", description="llvm, or numpy, which compiles nothing and is far slower."
    )
    threads: int = Field(
        default=0, ge=0, le=1024, description="Threads for one CPU call; 0 is the CPUs that it may use."
    )
    max_kernels: int = Field(
        default=512, ge=0, description="Window-specific kernels that each device keeps; 0 compiles none."
    )

    max_body_bytes: Size = Field(default=ByteSize(256 << 20), description="The largest request body, once inflated.")
    max_output_bytes: Size = Field(
        default=ByteSize(1 << 30), description="The most results that a request holds at once."
    )
    max_work: Count = Field(default=1 << 33, description="The most work in a request: its taps, or its bytes over 8.")
    max_rank: Count = Field(default=8, description="The most axes in a tensor.")
    max_steps: Count = Field(default=64, description="The most steps in a pipeline.")
    max_nesting: Count = Field(default=16, le=256, description="The deepest nesting of lists and maps in a body.")
    max_list_bytes: Size = Field(
        default=ByteSize(8 << 20), description="The most of a body that is not base64 or binary data."
    )
    max_list_items: Count = Field(default=1 << 19, description="The most list entries in a request, or in a reply.")
    max_shared_regions: Count = Field(default=128, le=4096, description="The most regions of shared memory.")
    max_shared_bytes: Size = Field(default=ByteSize(4 << 30), description="The most bytes in all those regions.")

    max_inflight_bytes: Size = Field(
        default=ByteSize(768 << 20), description="Memory that large requests may hold together."
    )
    max_queue: int = Field(default=16, ge=0, description="Requests that may wait for that memory; the next gets a 429.")
    queue_timeout: Timeout = Field(default=5, description="Seconds that a request may wait for memory and workers.")
    body_timeout: Timeout = Field(default=60, description="Seconds to deliver a request's body, or to take its reply.")
    stall_timeout: Timeout = Field(
        default=15, description="Seconds for the headers, or with no byte moving in either body."
    )

    shutdown_delay: Seconds = Field(
        default=0, description="Seconds to go on serving after SIGTERM has failed readiness."
    )
    shutdown_timeout: Seconds = Field(default=25, description="Seconds, after that, for requests in flight to finish.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = Field(
        default="info", description="debug logs every request, info only refusals; or warning, or error."
    )

    @model_validator(mode="before")
    @classmethod
    def _keep_empty_key(cls, given: dict[str, object]) -> dict[str, object]:
        """Pass an empty key on to be refused. Every other variable counts as unset when it is empty."""
        is_set = variable("api_key") in map(str.upper, os.environ)
        return {"api_key": "", **given} if is_set else given

    @field_validator("api_key", mode="before")
    @classmethod
    def _split_keys(cls, value: object) -> object:
        if isinstance(value, list | tuple):
            value = [key.get_secret_value() if isinstance(key, SecretStr) else key for key in value]
        # An empty key most likely comes from a missing file or shell variable, and must not leave the server open.
        if (keys := _entries(value)) == []:
            raise ValueError("the key is empty; give one, or leave it unset to serve with no key")
        return keys or value

    @field_validator("cors_origin", mode="before")
    @classmethod
    def _split_origins(cls, value: object) -> object:
        return value if (entries := _entries(value)) is None else list(map(_origin, entries))

    @model_validator(mode="after")
    def _key_needs_certificate(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError(f"{flag('tls_key')} needs {flag('tls_cert')}")
        return self

    def cite(self, setting: str) -> str:
        """Return a limit's flag and value, as a refusal names them."""
        value = getattr(self, setting)
        return f"{flag(setting)} is {value:g}" if isinstance(value, float) else f"{flag(setting)} is {int(value)}"


def log_unknown_variables() -> None:
    """Warn of each OPSERVE_* variable that nothing reads. Its value may be a secret, so only its name is logged."""
    known = set(map(variable, Settings.model_fields))
    for name in sorted(os.environ):
        if name.upper().startswith(PREFIX) and name.upper() not in known and name not in _OTHER_VARIABLES:
            log.warning("the variable %s is not a setting, and has no effect; see opserve serve --help", name)
