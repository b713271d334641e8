"""Which kind of server a study gets, and why."""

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
    """The mode and the reason. A server with native backends comes before the embedded one."""
    if spec.launch != "auto":
        return spec.launch, "server.launch says so"
    for launch, key in spec.implied.items():
        return launch, f"server.{key} is set"
    if binary := find_binary("tritonserver", INSTALLATION / "bin"):
        return "local", f"{binary} is installed"
    if in_python and installed("pytriton"):
        return "embedded", "the model runs in Python, and needs this environment's packages"
    try:
        return "docker", f"Docker has {newest_image()}"
    except DockerFailed as error:
        return "embedded", f"there is no tritonserver on PATH, and {error}"


def choose_server(file: StudyFile, in_python: bool, wanted: frozenset[str]) -> ServerChoice:
    """`wanted` are the backends that the study could use."""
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
    """The names of their locks."""
    site = server.site
    gpus = [str(gpu.uuid) for gpu in (site.gpu, *site.other_gpus) if gpu and on_gpu]
    return [url] if (url := server.hardware.get("url")) else gpus or ["the CPU"]
