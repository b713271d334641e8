"""Chooses which kind of Triton a study gets, and says why."""

from dataclasses import dataclass

from autotune.errors import installed
from autotune.hardware.nvml import choose_card
from autotune.serving.attached import AttachedServer
from autotune.serving.docker import DockerFailed, DockerServer, newest_image
from autotune.serving.embedded import EmbeddedServer
from autotune.serving.local import INSTALLATION, LocalServer, find_binary
from autotune.serving.server import Server, TritonServer
from autotune.study.server import ServerSpec
from autotune.study.spec import StudyFile


@dataclass(frozen=True)
class ServerChoice:
    server: TritonServer
    launch: str
    reason: str
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.launch}, since {self.reason}"


def choose_launch(spec: ServerSpec, in_python: bool) -> tuple[str, str]:
    """Return how to launch Triton, and why. One with native backends is preferred to the wheel."""
    if spec.launch != "auto":
        return spec.launch, "server.launch says so"
    if launch := next(iter(spec.implied), None):
        return launch, f"server.{spec.implied[launch]} is set"
    if binary := find_binary("tritonserver", INSTALLATION / "bin"):
        return "local", f"{binary} is installed"
    if in_python and installed("pytriton"):
        return "embedded", "the model runs in Python, and needs this environment's packages"
    try:
        return "docker", f"Docker has {newest_image()}"
    except DockerFailed as error:
        return "embedded", f"there is no tritonserver on PATH, and {error}"


def choose_server(file: StudyFile, in_python: bool, wanted: frozenset[str]) -> ServerChoice:
    """Return the Triton for a study. `wanted` are the backends that the study could use."""
    spec = file.study.server
    launch, reason = choose_launch(spec, in_python)
    if launch == "attach":
        attached = AttachedServer(file, wanted)
        return ServerChoice(attached, launch, reason, tuple(attached.notes))
    card, note = choose_card(spec.gpus, file.place("server.gpus"))
    server = {"local": LocalServer, "docker": DockerServer}.get(launch)
    chosen = server(file, card) if server else EmbeddedServer(spec, card)
    return ServerChoice(chosen, launch, reason, (note,) if note else ())


def devices_of(server: Server, on_gpu: bool) -> list[str]:
    """List the names of the devices that must be locked while a server is measured."""
    site = server.site
    gpus = [str(gpu.uuid) for gpu in (site.gpu, *site.other_gpus) if gpu and on_gpu]
    return [url] if (url := server.hardware.get("url")) else gpus or ["the CPU"]
