"""Runs Triton in NVIDIA's image. No container outlives the command, and no image is pulled."""

import csv
import io
import re
import shutil
import subprocess
import uuid
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import psutil

from autotune.errors import AutotuneError, BadInput
from autotune.hardware.nvml import Card
from autotune.serving.launched import LOOPBACK, LaunchedServer, Start
from autotune.serving.process import NO_TELEMETRY, Guarded, scratch_folder
from autotune.serving.regions import FOLDER
from autotune.serving.trtexec import USUAL_PLACE, find_trtexec
from autotune.study.spec import StudyFile

ANSWER_TIMEOUT_S = 30
IMAGE = re.compile(r"(?:\S+/)?nvidia/tritonserver:(\d\d\.\d\d)-py3")
TRTEXEC = f'exec "$(command -v trtexec || echo {USUAL_PLACE}/trtexec)" "$@"'


class DockerFailed(Exception):
    """Docker is missing, or did not do as it was asked."""


def _ask(*arguments: str) -> str:
    run = partial(subprocess.run, capture_output=True, text=True, errors="replace")
    try:
        done = run(["docker", *arguments], stdin=subprocess.DEVNULL, timeout=ANSWER_TIMEOUT_S)
    except FileNotFoundError:
        raise DockerFailed("Docker is not installed") from None
    except OSError as error:
        raise DockerFailed(f"Docker cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise DockerFailed(f"Docker did not answer in {ANSWER_TIMEOUT_S} s") from None
    if done.returncode:
        raise DockerFailed(" ".join(done.stderr.split())[:300])
    return done.stdout.strip()


def newest_image() -> str:
    """Return the newest Triton image that has been pulled, or raise DockerFailed."""
    listed = _ask("image", "ls", "--format", "{{.Repository}}:{{.Tag}}").split()
    if found := [match for name in listed if (match := IMAGE.fullmatch(name))]:
        return max(found, key=lambda match: match[1])[0]
    raise DockerFailed("Docker has no nvidia/tritonserver image")


def _mount(source: Path, target: str, *options: str) -> str:
    """Return the flag that mounts a folder. It is CSV, since a path may hold commas and colons."""
    line = io.StringIO()
    fields = ["type=bind", f"source={source}", f"target={target}", *options]
    csv.writer(line, lineterminator="").writerow(fields)
    return f"--mount={line.getvalue()}"


class DockerServer(LaunchedServer):
    launch = "docker"
    remedy = "check the image, and that the NVIDIA Container Toolkit and the driver suit it"

    def __init__(self, file: StudyFile, card: Card | None) -> None:
        spec = file.study.server
        super().__init__(spec, card)
        self.place = file.place("server.image")
        try:
            self._image = spec.image or newest_image()
            # Use its id from here on, so that a pull during the run changes nothing.
            self._id = _ask("image", "inspect", "--format", "{{.Id}}", self._image)
        except DockerFailed as error:
            image = spec.image or "for NGC's nvidia/tritonserver:26.07-py3"
            fix = f"check that 'docker ps' works, and run 'docker pull' {image}"
            raise BadInput(self.place, str(error), fix) from None
        if self._builds_engines():
            self.trtexec = find_trtexec(self._run_trtexec, self._id)

    @cached_property
    def software(self) -> dict[str, str]:
        return super().software | {"image": self._image, "image_id": self._id}

    @cached_property
    def _backends(self) -> frozenset[str]:
        listing = ["/opt/tritonserver/backends"]
        with self._run(scratch_folder(), ["--entrypoint=ls"], listing, gpu=None) as process:
            code = process.exit_code(self._start_timeout_s)
            if code is None:
                cause = f"a container of it did not run in {self._start_timeout_s:g} s"
                raise AutotuneError(self.place, cause, "raise server.load_timeout_s")
            if code:
                cause = f"its backends cannot be listed: {' '.join(process.output()[-2:])}"
                raise AutotuneError(self.place, cause, "name an image of Triton")
            return frozenset(line for line in process.output() if " " not in line)

    def _start(self, start: Start) -> Guarded:
        inner = (8000, 8001) if self.wire.name == "grpc" else (8000,)
        ports = zip(start.ports, inner, strict=False)
        options = ["--shm-size=1g", _mount(start.scratch / "models", "/models", "readonly")]
        if self.region and self.region.on_gpu:  # CUDA IPC works only within one namespace
            options = ["--ipc=host", "--pid=host", options[1]]
        elif self.region:
            options.append(_mount(FOLDER / self.region.name, f"{FOLDER}/{self.region.name}"))
        options += (f"--publish={LOOPBACK}:{outer}:{inner}" for outer, inner in ports)
        options += (f"--env={name}={value}" for name, value in NO_TELEMETRY.items())
        command = ["tritonserver", "--model-repository=/models", *start.flags]
        return self._run(start.scratch, options, command, start.gpu, start.identity)

    def _run_trtexec(self, flags: Sequence[str], folder: Path) -> Guarded:
        """Start trtexec through the image's entrypoint, which fits its CUDA to an older driver.
        What it writes belongs to root, but we own the folder and so can move it."""
        options, gpu = [_mount(folder, "/work"), "--workdir=/work"], self.card and self.card.gpu
        command = ["bash", "-c", TRTEXEC, "trtexec", *flags]
        return self._run(folder, options, command, gpu.uuid if gpu else None)

    def _run(
        self, folder: Path, options: list[str], command: list[str], gpu: str | None, name: str = ""
    ) -> Guarded:
        name = name or f"autotune_{uuid.uuid4().hex}"
        # The image asks for all GPUs, and gets them where NVIDIA's runtime is Docker's default.
        device = f"--gpus=device={gpu}" if gpu else "--env=NVIDIA_VISIBLE_DEVICES=void"
        run = ["docker", "run", "--rm", "--pull=never", f"--name={name}", device, *options]
        removal = ["docker", "rm", "--force", name]  # killing the client leaves it running
        if "--ipc=host" in options:  # only Triton itself can remove its regions from the host
            removal = ["docker", "stop", name]
        return Guarded([*run, self._id, *command], folder, cleanup=removal)

    def _family(self, process: Guarded, start: Start) -> list[psutil.Process]:
        """List the container's processes, or none if they cannot be seen from this process."""
        try:
            pid = int(_ask("inspect", "--format", "{{.State.Pid}}", start.identity))
            first = psutil.Process(pid)
            ours = f"--id={start.identity}" in first.cmdline()
            return [first, *first.children(recursive=True)] if ours else []
        except (DockerFailed, ValueError, psutil.Error):
            return []

    def _put(self, file: Path, path: Path) -> None:
        """Hard-link or copy a file, since a symbolic link would lead out of the container."""
        try:
            path.hardlink_to(file.resolve())
        except OSError:
            shutil.copy(file, path)
