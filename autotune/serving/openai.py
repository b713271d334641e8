"""Serves LLMs through the OpenAI API, started by a preset's commands or running already."""

import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property

import psutil

from autotune.errors import BadInput, suggest
from autotune.hardware.host import memory_mb, read_host
from autotune.hardware.meter import Meter, Reading, together
from autotune.hardware.nvml import Card
from autotune.load.client import SocketClient
from autotune.load.generating import openai_wire
from autotune.load.transport import Address, Wire
from autotune.serving.launched import LOOPBACK, PORT_TRIES, free_ports
from autotune.serving.process import (
    NO_TELEMETRY,
    Guarded,
    scratch_folder,
    server_environment,
    summarize,
)
from autotune.serving.remote import UNKNOWN_HOST, reach
from autotune.serving.server import ConfigFailed, Deployment, Files, RequestRefused, Servable
from autotune.serving.triton import Endpoint, check_holds_gpu
from autotune.study.recipe import OF_A_START, Recipe
from autotune.study.server import ServerSpec
from autotune.study.site import Site
from autotune.variants.launch import LAUNCH, Launch, filled

POLL_S = 0.1
VERSION_TIMEOUT_S = 120
FAULT = re.compile(r"(?i)error|fail|out of memory|invalid")
UNREADY = re.compile(r"HTTP (404|429|503)|cannot connect|cut off")


@dataclass
class OpenAiDeployment(Deployment):
    processes: list[Guarded] = field(default_factory=list)

    def family(self) -> list[psutil.Process]:
        return [each for process in self.processes for each in process.processes()]

    def memory_mb(self) -> float | None:
        """Return the servers' host memory, or None for a container, whose memory we cannot see."""
        family = self.family()
        with suppress(psutil.Error):
            return None if any(each.name() == "docker" for each in family) else memory_mb(family)
        return None

    def last_words(self) -> str:
        ended = next((each for each in self.processes if each.exit_code() is not None), None)
        telling, code = ([ended], ended.exit_code()) if ended else (self.processes, None)
        lines = [line.strip() for each in telling for line in each.log_output() if line.strip()]
        faults = list(filter(FAULT.search, lines)) or (lines if ended else [])
        return summarize(faults, code)

    def answer(self, wire: Wire, request: bytes, deadline: float) -> None:
        """Resend a request until it is answered, since a server may call itself ready too soon."""
        while True:
            seconds = max(POLL_S, deadline - time.monotonic())
            first = SocketClient(wire, self.address).closed_loop([request], [1], seconds)
            if first.cut_short:
                words = "its first request had no answer by server.load_timeout_s"
                raise ConfigFailed("hang", words)
            if not (errors := first.ledger.errors):
                return
            if not (self.processes and UNREADY.search(errors[0])):
                raise RequestRefused("crash", errors[0])
            self.wait(deadline, errors[0])

    def wait(self, deadline: float, words: str) -> None:
        time.sleep(POLL_S)
        if any(process.exit_code() is not None for process in self.processes):
            raise ConfigFailed("load", self.last_words())
        if time.monotonic() > deadline:
            raise ConfigFailed("hang", f"it was not ready by server.load_timeout_s: {words}")


class StartedOpenAi:
    def __init__(
        self, spec: ServerSpec, recipes: Mapping[str, Recipe], cards: Sequence[Card]
    ) -> None:
        self._spec, self.wire = spec, openai_wire(spec.endpoint)
        self._recipes, self._cards = recipes, cards
        self.hardware = asdict(read_host()) | ({"gpus": len(cards)} if len(cards) > 1 else {})
        gpus = tuple(card.gpu for card in cards)
        first = gpus[0] if gpus else None
        self.site = Site(read_host().cores, gpu=first, own_python=False, other_gpus=gpus[1:])

    @cached_property
    def software(self) -> dict[str, str]:
        return {"server": "local"} | {name: _version(own) for name, own in self._recipes.items()}

    @contextmanager
    def deploy(self, servable: Servable) -> Iterator[OpenAiDeployment]:
        files = servable.model.files
        launch = Launch.model_validate_json(files[LAUNCH].read_bytes())
        if (needed := launch.replicas * launch.gpus) > len(self._cards):
            raise ConfigFailed("load", f"it needs {needed} GPU(s), and has {len(self._cards)}")
        for left in reversed(range(PORT_TRIES)):
            with ExitStack() as stack:
                try:
                    deployment = self._start(stack, launch, files, servable.request)
                except ConfigFailed as error:  # another process may have taken the port first
                    if left and "port_taken" in error.causes:
                        continue
                    raise
                yield deployment
                return

    def _start(
        self, stack: ExitStack, launch: Launch, files: Files, request: bytes
    ) -> OpenAiDeployment:
        cards = self._cards[: launch.replicas * launch.gpus]

        def read() -> Reading:
            return together([card.read() for card in cards])

        before, began = read() if cards else None, time.monotonic()
        addresses = [(LOOPBACK, port) for port in free_ports(launch.replicas)]
        up = OpenAiDeployment(addresses[0], self.wire, self._spec.load_timeout_s)
        deadline = began + up.patience_s
        for number, address in enumerate(addresses):
            own = cards[number * launch.gpus : (number + 1) * launch.gpus]
            up.processes += _replica(stack, launch, files, address, own)
        model = launch.model
        for address in addresses:
            while words := _unready(Endpoint(address), launch.ready):
                up.wait(deadline, words)
            model = _served_name(Endpoint(address), launch.model)
            wire = openai_wire(self._spec.endpoint, [address], model=model, forcing=launch.forcing)
            up.answer(wire, request, deadline)
        up.cold_start_s = round(time.monotonic() - began, 3)
        up.wire = openai_wire(self._spec.endpoint, addresses, model=model, forcing=launch.forcing)
        if before:
            up.meter = Meter(read, before, lambda: {process.pid for process in up.family()})
            check_holds_gpu(up.meter, before_mb=0)
        return up


class AttachedOpenAi:
    """An endpoint that is measured as it runs. Its hardware and its other traffic are unknown."""

    def __init__(self, spec: ServerSpec, model: str, place: str) -> None:
        self._spec, url = spec, str(spec.url).removesuffix("/v1")
        self._endpoint = reach(spec.model_copy(update={"url": url})).http
        self.site = Site(0, own_python=False)
        self.hardware = UNKNOWN_HOST | {"url": url}
        self.software = {"server": "attach"}
        try:
            served = _models(self._endpoint)
        except ConfigFailed as error:
            if "not_found" not in error.causes:
                fix = "check that it is running, and server.headers and server.ca_file"
                raise BadInput(place, f"cannot use {url}: {error}", fix) from None
            served = []
        if served and model not in served:
            raise BadInput(place, f"it does not serve '{model}'", suggest(model, served)[:500])
        self.wire = openai_wire(spec.endpoint, (), self._endpoint.access, model)

    @contextmanager
    def deploy(self, servable: Servable) -> Iterator[OpenAiDeployment]:
        up = OpenAiDeployment(self._endpoint.address, self.wire, self._spec.load_timeout_s)
        up.answer(self.wire, servable.request, time.monotonic() + up.patience_s)
        yield up


def _replica(
    stack: ExitStack, launch: Launch, files: Files, address: Address, cards: Sequence[Card]
) -> list[Guarded]:
    """Start one replica's commands. They share a folder, which is removed with the first one."""
    scratches = [scratch_folder() for _ in launch.commands]
    folder, work = scratches[0] / "model", scratches[0] / "work"
    folder.mkdir()
    work.mkdir()
    for path, file in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).symlink_to(file.absolute())
    values = {"folder": folder, "scratch": work, "host": address[0], "port": address[1]}
    gpus = ",".join(str(card.gpu.uuid) for card in cards)
    numbers = ",".join(str(card.gpu.uuid if card.gpu.mig else card.number) for card in cards)
    values |= {"gpus": gpus, "gpu_numbers": numbers, "id": f"autotune_{uuid.uuid4().hex}"}
    own = {name: filled(text, values) for name, text in launch.environment.items()}
    environment = os.environ | server_environment(gpus) | own
    stop = [filled(word, values) for word in launch.stop]
    commands = [[filled(word, values) for word in command] for command in launch.commands]
    return [
        stack.enter_context(Guarded(command, scratch, environment, cleanup=stop))
        for command, scratch in zip(commands, scratches, strict=True)
    ]


def _unready(endpoint: Endpoint, path: str) -> str:
    try:
        endpoint.call(path, timeout_s=5)
    except ConfigFailed as error:
        return f"{path}: {error}"
    return ""


def _models(endpoint: Endpoint) -> list[str]:
    try:
        return [str(model["id"]) for model in endpoint.json("/v1/models")["data"]]
    except (KeyError, TypeError):
        return []


def _served_name(endpoint: Endpoint, given: str) -> str:
    """Return the name under which the server has the model, since an image may give it its own."""
    with suppress(ConfigFailed):
        served = _models(endpoint)
        return served[0] if served and given not in served else given
    return given


def printed(command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Return the lines that a server prints for its version or its help, or none if that fails."""
    folder = scratch_folder()
    unset = dict.fromkeys(OF_A_START, "") | {"scratch": folder, "folder": folder, "host": LOOPBACK}
    own = {name: filled(text, unset) for name, text in variables.items() if "{gpu" not in text}
    # It may see the GPUs, since vLLM cannot list its flags without one; and wide lines cut no flag.
    with Guarded(command, folder, os.environ | NO_TELEMETRY | own | {"COLUMNS": "500"}) as process:
        lines = process.output(whole=True) if process.exit_code(VERSION_TIMEOUT_S) == 0 else []
    return [line.strip() for line in lines if line.strip()]


def _version(recipe: Recipe) -> str:
    lines = printed(recipe.version, recipe.environment) if recipe.version else []
    named = (x.partition(":")[2].strip() for x in lines if x.lower().startswith("version:"))
    return next(named, lines[-1] if lines else "of an unknown version")[:100]
