"""Defines the keys under `server`. A study holds the names of secrets, never their values."""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from autotune.study.values import (
    Count,
    File,
    Invalid,
    Lowercase,
    Positive,
    Section,
    listed,
    one_of,
    plain_number,
)

LAUNCHES = ("embedded", "local", "docker", "attach")
TRANSPORTS = ("network", "system_shared_memory", "cuda_shared_memory")
DEFAULT_LOAD_TIMEOUT_S = 300
VARIABLE = re.compile(r"\$\{(\w+)\}")
SECRET_HEADER = re.compile(
    r"(?i)auth|cookie|credential|jwt|key|pass|secret|session|signature|token"
)
OWN_HEADERS = ("connection", "content-length", "content-type", "host", "te", "transfer-encoding")
TLS_KEYS = ("ca_file", "cert_file", "key_file")
KEYS_OF = {
    "attach": ("url", "grpc_url", "metrics_url", "headers", "backends", *TLS_KEYS),
    "docker": ("image",),
    "local": ("binary", "backend_directory", "trtexec"),
}


def _url(url: str) -> str:
    """Validate and tidy a URL. Errors do not quote it, since it may hold a password."""
    if "@" in url or "?" in url:
        raise Invalid("a URL here holds no password or query", "put secrets in server.headers")
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not re.fullmatch(r"[!-~]+", url.strip()):
        raise Invalid("this is not a URL", "write http://HOST:PORT, or https:// for TLS")
    return url.strip().rstrip("/")


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):  # a slip may have put a secret in it
            raise Invalid("a header's name is malformed", "write each as NAME: VALUE")
        if name.lower() in OWN_HEADERS:
            raise Invalid(f"{name} is set by autotune itself", "remove it")
        if SECRET_HEADER.search(name) and not VARIABLE.search(value):
            fix = "put the secret in an environment variable, and write ${ITS_NAME} in its place"
            raise Invalid(f"the value of {name} would be stored with each run", fix)
    return headers


def _gpus(value: Any) -> tuple[str, ...] | None:
    names = tuple(str(name).strip() for name in listed(value))
    if [name.lower() for name in names] in (["none"], ["all"]):
        return () if names[0].lower() == "none" else None
    for name in names:
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-[0-9a-f-]+", name):
            raise Invalid(f"'{name}' names no GPU", "give 'none', or what 'nvidia-smi -L' lists")
    return names


def _backend_setting(setting: str) -> str:
    if not re.fullmatch(r"[\w-]+,[\w-]+=.+", setting) or "shm-region-prefix" in setting:
        fix = "write it in quotes, like 'tensorrt,version-compatible=true'"
        raise Invalid(f"'{setting}' is not a BACKEND,KEY=VALUE that can be set", fix)
    if "enable-global-threadpool" in setting:
        raise Invalid("it would void each config's threads_per_instance", "remove it")
    return setting


def _image(image: str) -> str:
    if not re.fullmatch(r"\w[\w./:@-]*", image):
        raise Invalid(f"'{image}' is not an image's name", "give one that 'docker images' lists")
    return image


Url = Annotated[str, AfterValidator(_url)]
BackendSetting = Annotated[str, AfterValidator(_backend_setting)]


class ServerSpec(Section):
    launch: Annotated[str, one_of("auto", *LAUNCHES)] = "auto"
    protocol: Annotated[str, one_of("http", "grpc", "openai")] = "http"
    endpoint: Annotated[str, one_of("chat", "completions")] = "chat"
    load_timeout_s: Annotated[Positive, Field(le=86_400)] = DEFAULT_LOAD_TIMEOUT_S
    gpus: Annotated[tuple[str, ...] | None, BeforeValidator(_gpus)] = None
    price_per_hour: Positive | None = None
    backend_config: Annotated[tuple[BackendSetting, ...], BeforeValidator(listed)] = ()
    binary: File | None = None
    backend_directory: File | None = None
    trtexec: File | None = None
    image: Annotated[str, AfterValidator(_image)] | None = None
    url: Url | None = None
    grpc_url: Url | None = None
    metrics_url: Url | None = None
    headers: Annotated[dict[str, str], AfterValidator(_headers)] = Field(default_factory=dict)
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None
    backends: Annotated[tuple[Lowercase, ...], BeforeValidator(listed)] = ()
    allow_shared: bool = False
    transport: Annotated[str, one_of(*TRANSPORTS)] | None = None
    http_threads: Annotated[Count, Field(le=1024)] | None = None
    pinned_memory_mb: (
        Annotated[int, Field(ge=0, le=2**20), BeforeValidator(plain_number)] | None
    ) = None

    @property
    def shares_memory(self) -> bool:
        return self.transport not in (None, TRANSPORTS[0])

    @property
    def flags(self) -> list[str]:
        """List the flags of Triton that the study sets, beside its backends' settings."""
        pinned = None if self.pinned_memory_mb is None else self.pinned_memory_mb * 2**20
        values = {"http-thread-count": self.http_threads, "pinned-memory-pool-byte-size": pinned}
        return [f"--{flag}={value}" for flag, value in values.items() if value is not None]

    @property
    def implied(self) -> dict[str, str]:
        """Return the launch modes that the keys imply, each with the first key that implies it."""
        return {m: key for m, keys in KEYS_OF.items() for key in keys[::-1] if getattr(self, key)}

    @property
    def onnx_default_batch(self) -> int | None:
        """Return the default-max-batch-size that backend_config gives ONNX Runtime, if any."""
        pattern = r"onnxruntime,default-max-batch-size=([0-9]{1,4})"
        found = (re.fullmatch(pattern, setting) for setting in reversed(self.backend_config))
        return next((int(match[1]) for match in found if match), None)

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.launch == "auto" and len(self.implied) > 1:
            keys = " and ".join(self.implied.values())
            raise Invalid(f"{keys} are for different servers", "choose with server.launch")
        attached = self.launch == "attach" or (self.launch == "auto" and "attach" in self.implied)
        if attached and not self.url:
            raise Invalid("there is no URL to attach to", "add 'url: http://HOST:PORT'")
        if attached and self.backend_config:
            raise Invalid("a running server has its own backend_config", "remove that key")
        if (attached or self.protocol == "openai") and (self.flags or self.shares_memory):
            cause = (
                "transport, http_threads and pinned_memory_mb are for a Triton that autotune starts"
            )
            raise Invalid(cause, "remove them")
        return self
