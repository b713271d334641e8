"""Starts a Triton of our own anew for each deployment.

A start costs less than an unload, leaves nothing of an earlier config in the memory figures, resets
what a backend sets once for each process, and recovers from any crash or hang in the same way.
Only the number of instances changes in place.
"""

import re
import shutil
import socket
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import psutil

from autotune.errors import AutotuneError
from autotune.hardware.host import memory_mb, read_host
from autotune.hardware.meter import Meter
from autotune.hardware.nvml import Card
from autotune.model import pbtxt
from autotune.model.pbtxt import ModelConfig
from autotune.model.source import Model
from autotune.records.backends import RUNNER_HOST
from autotune.serving import triton
from autotune.serving.causes import causes_in
from autotune.serving.process import Guarded, scratch_folder, summarize
from autotune.serving.regions import Region
from autotune.serving.server import Adapter, ConfigFailed, Deployment, Files, Servable, Totals
from autotune.serving.timeouts import LoadTimeouts
from autotune.serving.triton import Control, Endpoint
from autotune.study.server import ServerSpec
from autotune.study.site import Site
from autotune.variants.backend import Trtexec
from autotune.variants.backends import backend_named

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 120  # or server.load_timeout_s, if that is longer
PORT_TRIES = 5
CHATTER = re.compile(r"[IW]\d{4} |=|\*")  # information, warnings and banners in the log
REMOVAL_S = 1.2  # what Triton takes to remove a Python instance
Family = Callable[[], list[psutil.Process]]  # lists the server's processes
Timeout = Callable[[Sequence[ModelConfig]], float]  # gives the seconds that a load may take


@dataclass(frozen=True)
class Start:
    """The settings for one start of the server. Its repository is `scratch / "models"`."""

    scratch: Path
    identity: str
    ports: tuple[int, int]  # HTTP and gRPC, on loopback
    gpu: str | None  # the UUID of the only GPU that it may see
    flags: tuple[str, ...]  # those that no kind of launch changes

    @property
    def on_this_host(self) -> list[str]:
        """Return all the flags for a server that runs outside a container."""
        http = f"--http-address={LOOPBACK}", f"--http-port={self.ports[0]}"
        grpc = f"--grpc-address={LOOPBACK}", f"--grpc-port={self.ports[1]}"
        return [*self.flags, f"--model-repository={self.scratch / 'models'}", *http, *grpc]


class LaunchedDeployment(Deployment):
    def __init__(
        self, process: Guarded, family: Family, control: Control, repository: Path, limit: Timeout
    ) -> None:
        super().__init__(control.inference, control.wire, patience_s=0.0)
        self.control, self._members = control, list[Control]()
        self._family, self.repository, self._process = family, repository, process
        self._instances, self._timeout_s = 0, limit

    def load(
        self, config: ModelConfig, request: bytes | None, members: Sequence[ModelConfig] = ()
    ) -> None:
        patience_s = self.patience_s = self._timeout_s([*members, config])
        self._members = [replace(self.control, name=member.name) for member in members]
        models = [*zip(self._members, members, strict=True), (self.control, config)]
        for control, own in models:
            path = self.repository / control.name / "config.pbtxt"
            path.write_text(pbtxt.text(own), encoding="utf-8")
        before_mb, began = self.meter.held_mb() if self.meter else None, time.monotonic()
        try:
            for control, own in models[:-1]:
                control.load(patience_s)
                triton.check_effective(own, control.effective())
            self.control.load(patience_s)
            if request is not None:
                self.control.prove(config, request, patience_s)
        except ConfigFailed as error:
            logged = self.last_words()  # which also copies them into the run's log
            logged = "" if error.failure == "load" else logged  # that error has them already
            words = "; ".join(filter(None, (str(error).strip(), logged)))
            raise type(error)(error.failure, words.replace(f"{self.repository}/", "")) from None
        self.cold_start_s = None if self._instances else round(time.monotonic() - began, 3)
        self._instances = pbtxt.instance_count(config)
        placed = [own for _, own in models if any(map(pbtxt.asks_for_gpu, own.instance_group))]
        is_python = {own.backend for own in placed or [config]} == {RUNNER_HOST}
        if self.meter and before_mb is not None and is_python:
            triton.check_holds_gpu(self.meter, before_mb)

    def totals(self) -> Totals:
        own = self.control.totals()
        each = {member.name: member.totals() for member in self._members}
        return replace(own, models={self.control.name: own} | each) if each else own

    def resize(self, config_pbtxt: str, request: bytes) -> bool:
        """Change the number of instances in place, or return False if a new start is better."""
        config = pbtxt.for_measuring(config_pbtxt)
        removed = self._instances - pbtxt.instance_count(config)
        # A GPU's allocator, and a native backend's, never give memory back.
        if self.meter or self._members or config.backend != RUNNER_HOST:
            return False
        if removed * REMOVAL_S > (self.cold_start_s or 0):
            return False
        self.load(config, request)
        return True

    def pids(self) -> set[int]:
        return {process.pid for process in self._family()}

    def memory_mb(self) -> float | None:
        return memory_mb(self._family())

    def last_words(self) -> str:
        lines = [line.strip() for line in self._process.log_output() if not CHATTER.match(line)]
        # Without a GPU, every start logs errors about CUDA.
        noise = r"(?i)nvml|dcgm" if self.meter else r"(?i)cuda|nvml|dcgm"
        faults = [line for line in lines if line and not re.search(noise, line)]
        bare = [re.sub(r"^E\d{4} .*?\] ", "", line) for line in faults]
        return summarize(bare, self._process.exit_code(0.1))


class LaunchedServer(ABC):
    launch: str
    place = "server.launch"
    remedy: str  # for a server that does not start
    trtexec: Trtexec | None = None

    def __init__(self, spec: ServerSpec, card: Card | None = None) -> None:
        self._spec, self.wire, self.card = spec, triton.wire_for(spec.protocol), card
        self._timeouts, self.hardware = LoadTimeouts(spec.load_timeout_s), asdict(read_host())
        self.region: Region | None = None  # which each start of the server is told of
        self._region_flags: list[str] = []
        self._start_timeout_s = max(START_TIMEOUT_S, spec.load_timeout_s)

    @abstractmethod
    def _start(self, start: Start) -> Guarded: ...

    def _family(self, process: Guarded, start: Start) -> list[psutil.Process]:
        return process.processes()

    def _put(self, file: Path, path: Path) -> None:
        if path.parent.suffix == ".onnx":  # ONNX Runtime refuses external weights that are links
            shutil.copyfile(file, path)
        else:
            path.symlink_to(file.absolute())

    @cached_property
    def _backends(self) -> frozenset[str]:
        return frozenset({RUNNER_HOST})

    def _builds_engines(self) -> bool:
        return bool(self.card) and any(backend_named(b).builds_engines for b in self._backends)

    @cached_property
    def site(self) -> Site:
        host, gpu = read_host(), self.card.gpu if self.card else None
        site = Site(host.cores, host.half_precisions, self._backends, gpu, own_python=False)
        if gpu and any(backend_named(name).package for name in site.backends):
            site = replace(site, triton=triton.triton_release(self.software["triton"]))
        return replace(site, tensorrt=self.trtexec.version if self.trtexec else None)

    @cached_property
    def software(self) -> dict[str, str]:
        with self._started("none", {}, on_gpu=False) as deployment:
            version = str(deployment.control.endpoint.metadata().get("version"))
        engines = {"tensorrt": self.trtexec.version} if self.trtexec else {}
        return {"server": self.launch, "triton": version} | engines

    def expect(self, model: Model, adapt: Adapter | None = None) -> None:
        self.wire = triton.wire_for(self._spec.protocol, model=model, adapt=adapt)

    @contextmanager
    def deploy(self, servable: Servable) -> Iterator[LaunchedDeployment]:
        model, members = servable.model, servable.members
        variant = tuple(file for each in (model, *members) for file in each.files.values())
        config = pbtxt.for_measuring(model.config_pbtxt, cached=servable.cache_bytes > 0)
        others = [pbtxt.for_measuring(member.config_pbtxt) for member in members]
        flags = ["--disable-auto-complete-config"]
        if any(map(pbtxt.is_rate_limited, (config, *others))):  # Triton ignores it without this
            flags.append("--rate-limit=execution_count")
        if servable.cache_bytes:
            flags.append(f"--cache-config=local,size={servable.cache_bytes}")
        with self._started(model.name, model.files, servable.on_gpu, flags, variant) as deployment:
            for member in members:
                self._lay_out(deployment.repository / member.name, member.files)
            deployment.load(config, servable.request, others)
            self._timeouts.record(variant, [*others, config], deployment.cold_start_s or 0)
            yield deployment

    def complete(self, config: ModelConfig, files: Files) -> ModelConfig:
        with self._started(config.name, files, self.card is not None) as started:
            started.load(pbtxt.for_measuring(pbtxt.text(config)), None)
            return started.control.effective()

    @contextmanager
    def _started(
        self, name: str, files: Files, on_gpu: bool, flags: Sequence[str] = (), key: Hashable = ()
    ) -> Iterator[LaunchedDeployment]:
        """Start a server, with these files laid out. `key` names the variant for its timeouts."""
        if on_gpu and self.card is None:
            raise ConfigFailed("load", "it was to run on a GPU, and the server has none")
        card = self.card if on_gpu else None
        timeout_s = partial(self._timeouts.seconds, key, on_gpu=on_gpu)
        for _ in range(PORT_TRIES):
            before, start = card and card.read(), self._new_start(card, flags)
            with self._start(start) as process:
                endpoint = Endpoint((LOOPBACK, start.ports[0]))
                if not _came_up(process, endpoint, start.identity, self._start_timeout_s):
                    words = " ".join(process.log_output()[-3:])
                    if process.exit_code() is None:
                        words = f"it had not answered after {self._start_timeout_s:g} s. {words}"
                    if "port_taken" in causes_in(" ".join(process.output())):
                        continue
                    break
                if self.region and not self._registered(self.region, endpoint):
                    continue
                control = Control(endpoint, name, self.wire, (LOOPBACK, start.ports[1]))
                repository, family = start.scratch / "models", partial(self._family, process, start)
                deployment = LaunchedDeployment(process, family, control, repository, timeout_s)
                self._lay_out(repository / name, files)
                if card and before:
                    deployment.meter = Meter(card.read, before, deployment.pids)
                yield deployment
                return
        cause = f"the {self.launch} Triton did not start: {words}"
        raise AutotuneError(self.place, cause, self.remedy)

    def _registered(self, region: Region, server: Endpoint) -> bool:
        """Register a region, or return False if the server must be started again to allow that.
        A recent Triton needs a flag that an older one would refuse."""
        try:
            region.register(server)
        except ConfigFailed as error:
            if self._region_flags or "allow-client-shm" not in str(error):
                cause = f"the server cannot use the shared memory: {error}"
                raise AutotuneError("server.transport", cause, "remove that key") from None
            self._region_flags = ["--allow-client-shm=true"]
            return False
        return True

    def _new_start(self, card: Card | None, more: Sequence[str]) -> Start:
        scratch, identity = scratch_folder(), f"autotune_{uuid.uuid4().hex}"
        (scratch / "models").mkdir()
        flags = (
            f"--id={identity}",
            f"--backend-config=python,shm-region-prefix-name={identity}",
            *(f"--backend-config={setting}" for setting in self._spec.backend_config),
            "--model-control-mode=explicit",
            "--strict-readiness=false",
            *self._spec.flags,
            *self._region_flags,
            *more,
            f"--allow-grpc={self.wire.name == 'grpc'}".lower(),
            "--allow-metrics=false",
            "--log-info=false",
        )
        http, grpc = free_ports(2)
        ports = http, grpc if self.wire.name == "grpc" else http
        return Start(scratch, identity, ports, card.gpu.uuid if card else None, flags)

    def _lay_out(self, folder: Path, files: Files) -> None:
        for path, file in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            if path != "config.pbtxt":
                self._put(file, folder / path)
        # The Python backend would write bytecode here, which Triton takes for a changed model.
        for place in {(folder / path).parent for path in files if path.endswith(".py")}:
            (place / "__pycache__").touch()


def _came_up(process: Guarded, endpoint: Endpoint, identity: str, timeout_s: float) -> bool:
    """Wait until the server answers with our id, since another process may take the port first."""
    deadline = time.monotonic() + timeout_s
    while process.exit_code(0.02) is None and time.monotonic() < deadline:
        if endpoint.metadata().get("name") == identity:
            return True
    return False


def free_ports(count: int) -> list[int]:
    """Return distinct free ports. All are held at once, or the kernel may give one twice."""
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
