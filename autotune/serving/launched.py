"""A Triton of our own, started anew for each deployment.

A start costs less than an unload, leaves nothing of an earlier config in the memory figures, resets
what a backend sets once for each process, and recovers from any crash or hang in the same way.
Only the number of instances changes in place.
"""

import re
import socket
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import psutil

from autotune.errors import AutotuneError
from autotune.hardware.host import memory_mb, read_host
from autotune.hardware.meter import Meter
from autotune.hardware.nvml import Card
from autotune.load.transport import Wire
from autotune.model import pbtxt
from autotune.model.pbtxt import for_measuring, is_rate_limited
from autotune.model.source import Model
from autotune.records.backends import RUNNER_HOST
from autotune.serving.causes import causes_in
from autotune.serving.process import Guarded, ending, scratch_folder
from autotune.serving.server import ConfigFailed, Deployment, Files, Servable, Totals
from autotune.serving.timeouts import LoadTimeouts
from autotune.serving.triton import (
    Control,
    Endpoint,
    check_effective,
    check_on_gpu,
    triton_release,
    wire_for,
)
from autotune.study.server import ServerSpec
from autotune.study.site import Site
from autotune.variants.backend import Trtexec
from autotune.variants.backends import backend_named

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 120  # or server.load_timeout_s, if that is longer
PORT_TRIES = 5
REMOVAL_S = 1.2  # what Triton takes to remove a Python instance


@dataclass(frozen=True)
class Start:
    """One start of the server. Its repository is `scratch / "models"`."""

    scratch: Path
    identity: str
    ports: tuple[int, int]  # HTTP and gRPC, on loopback
    gpu: str | None  # the UUID of the only GPU that it may see
    flags: tuple[str, ...]  # those that no kind of launch changes

    @property
    def on_this_host(self) -> list[str]:
        return [
            *self.flags,
            f"--model-repository={self.scratch / 'models'}",
            f"--http-address={LOOPBACK}",
            f"--http-port={self.ports[0]}",
            f"--grpc-address={LOOPBACK}",
            f"--grpc-port={self.ports[1]}",
        ]


class LaunchedDeployment(Deployment):
    def __init__(
        self,
        process: Guarded,
        family: Callable[[], list[psutil.Process]],
        control: Control,
        repository: Path,
        timeout_s: Callable[[Sequence[pbtxt.ModelConfig]], float],
    ) -> None:
        super().__init__(control.inference, control.wire, patience_s=0.0)
        self.control, self._members = control, list[Control]()
        self.family, self.repository, self._process = family, repository, process
        self._instances, self._timeout_s = 0, timeout_s

    def load(
        self,
        config: pbtxt.ModelConfig,
        request: bytes | None,
        members: Sequence[pbtxt.ModelConfig] = (),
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
                check_effective(own, control.effective())
            self.control.load(patience_s)
            if request is not None:
                self.control.prove(config, request, patience_s)
        except ConfigFailed as error:
            logged = self.last_words()
            logged = "" if error.failure == "load" else logged  # that error has them already
            words = "; ".join(filter(None, (str(error).strip(), logged)))
            raise type(error)(error.failure, words.replace(f"{self.repository}/", "")) from None
        self.cold_start_s = None if self._instances else round(time.monotonic() - began, 3)
        self._instances = pbtxt.instance_count(config)
        placed = [own for _, own in models if any(map(pbtxt.asks_for_gpu, own.instance_group))]
        if self.meter and len({own.backend for own in placed}) <= 1:
            check_on_gpu([*placed, config][0], self.meter, before_mb)

    def totals(self) -> Totals:
        own = self.control.totals()
        each = {member.name: member.totals() for member in self._members}
        return replace(own, models={self.control.name: own} | each) if each else own

    def resize(self, config_pbtxt: str, request: bytes) -> bool:
        """Change the number of instances in place. Return False, with nothing changed, where a new
        deployment is the better way."""
        config = for_measuring(config_pbtxt)
        removed = self._instances - pbtxt.instance_count(config)
        # A GPU's allocator, and a native backend's, keep what they have once had.
        if self.meter or self._members or config.backend != RUNNER_HOST:
            return False
        if removed * REMOVAL_S > (self.cold_start_s or 0):
            return False
        self.load(config, request)
        return True

    def memory_mb(self) -> float | None:
        return memory_mb(self.family())

    def last_words(self) -> str:
        lines = [
            x.strip() for x in self._process.log_output() if not re.match(r"[IW]\d{4} |=|\*", x)
        ]
        # Without a GPU, every start logs errors about CUDA.
        noise = r"(?i)nvml|dcgm" if self.meter else r"(?i)cuda|nvml|dcgm"
        faults = [line for line in lines if line and not re.search(noise, line)]
        words = [re.sub(r"^E\d{4} .*?\] ", "", line)[:300] for line in faults[-3:]]
        code = self._process.exit_code(0.1)
        return "; ".join(words + ([] if code is None else [f"the server {ending(code)}"]))


class LaunchedServer(ABC):
    launch: str
    place = "server.launch"
    remedy: str  # for a server that does not start
    trtexec: Trtexec | None = None

    def __init__(self, spec: ServerSpec, card: Card | None = None) -> None:
        self.wire, self.card = wire_for(spec.protocol), card
        self._protocol, self._backend_config = spec.protocol, spec.backend_config
        self._timeouts = LoadTimeouts(spec.load_timeout_s)
        self._start_timeout_s = max(START_TIMEOUT_S, spec.load_timeout_s)

    @abstractmethod
    def _start(self, start: Start) -> Guarded: ...

    @abstractmethod
    def _offers(self) -> dict[str, Any]:
        """Return the fields of its Site that differ with the kind of launch."""

    def _family(self, process: Guarded, start: Start) -> list[psutil.Process]:
        return process.processes()

    def _put(self, file: Path, path: Path) -> None:
        path.symlink_to(file.absolute())

    @cached_property
    def site(self) -> Site:
        host, trtexec = read_host(), self.trtexec
        offers = self._offers()
        has_native = self.card and any(
            backend_named(name).package for name in offers.get("backends", ())
        )
        return Site(
            host.cores,
            host.half_precisions,
            gpu=self.card.gpu if self.card else None,
            tensorrt=trtexec.version if trtexec else None,
            triton=triton_release(self.software["triton"]) if has_native else None,
            **offers,
        )

    @property
    def hardware(self) -> dict[str, Any]:
        return asdict(read_host())

    @cached_property
    def software(self) -> dict[str, str]:
        with self._started("none", {}, on_gpu=False) as deployment:
            triton = str(deployment.control.endpoint.metadata().get("version"))
        engines = {"tensorrt": self.trtexec.version} if self.trtexec else {}
        return {"server": self.launch, "triton": triton} | engines

    def expect(self, model: Model, adapt: Callable[[Wire], Wire] | None = None) -> None:
        self.wire = wire_for(self._protocol, model=model, adapt=adapt)

    @contextmanager
    def deploy(self, servable: Servable) -> Iterator[LaunchedDeployment]:
        model, members = servable.model, servable.members
        variant = tuple(file for each in (model, *members) for file in each.files.values())
        config = for_measuring(model.config_pbtxt, cached=servable.cache_bytes > 0)
        others = [for_measuring(member.config_pbtxt) for member in members]
        flags = ["--disable-auto-complete-config"]
        if any(map(is_rate_limited, (config, *others))):  # Triton ignores it without this
            flags.append("--rate-limit=execution_count")
        if servable.cache_bytes:
            flags.append(f"--cache-config=local,size={servable.cache_bytes}")
        with self._started(model.name, model.files, servable.on_gpu, flags, variant) as deployment:
            for member in members:
                self._lay_out(deployment.repository / member.name, member.files)
            deployment.load(config, servable.request, others)
            self._timeouts.record(variant, [*others, config], deployment.cold_start_s or 0)
            yield deployment

    def complete(self, config: pbtxt.ModelConfig, files: Files) -> pbtxt.ModelConfig:
        with self._started(config.name, files, self.card is not None) as started:
            started.load(for_measuring(pbtxt.text(config)), None)
            return started.control.effective()

    @contextmanager
    def _started(
        self,
        name: str,
        files: Files,
        on_gpu: bool,
        flags: Sequence[str] = (),
        variant: tuple[Path, ...] = (),
    ) -> Iterator[LaunchedDeployment]:
        if on_gpu and self.card is None:
            raise ConfigFailed("load", "it was to run on a GPU, and the server has none")
        card = self.card if on_gpu else None
        timeout_s = partial(self._timeouts.seconds, variant, on_gpu=on_gpu)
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
                control = Control(endpoint, name, self.wire, (LOOPBACK, start.ports[1]))
                repository, family = start.scratch / "models", partial(self._family, process, start)
                deployment = LaunchedDeployment(process, family, control, repository, timeout_s)
                self._lay_out(repository / name, files)
                if card and before:
                    deployment.meter = Meter(card.read, before, _ids(deployment.family))
                yield deployment
                return
        cause = f"the {self.launch} Triton did not start: {words}"
        raise AutotuneError(self.place, cause, self.remedy)

    def _new_start(self, card: Card | None, more: Sequence[str]) -> Start:
        scratch, identity = scratch_folder(), f"autotune_{uuid.uuid4().hex}"
        (scratch / "models").mkdir()
        flags = (
            f"--id={identity}",
            f"--backend-config=python,shm-region-prefix-name={identity}",
            *(f"--backend-config={setting}" for setting in self._backend_config),
            "--model-control-mode=explicit",
            "--strict-readiness=false",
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
        # The stub would write bytecode here, and Triton would take that for a changed model.
        for place in {(folder / path).parent for path in files if path.endswith(".py")}:
            (place / "__pycache__").touch()


def _ids(family: Callable[[], list[psutil.Process]]) -> Callable[[], set[int]]:
    return lambda: {process.pid for process in family()}


def _came_up(process: Guarded, endpoint: Endpoint, identity: str, timeout_s: float) -> bool:
    """Wait until the server answers with our id, since another process may take the port first."""
    deadline = time.monotonic() + timeout_s
    while process.exit_code(0.02) is None and time.monotonic() < deadline:
        if endpoint.metadata().get("name") == identity:
            return True
    return False


def free_ports(count: int) -> list[int]:
    """Choose free ports. Each is held until the last is chosen, or the kernel may give one
    twice."""
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
