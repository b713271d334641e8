"""Tunes on a Triton that is running already, and never loads, unloads or calls its own models."""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import quote

from autotune.errors import AutotuneError, BadInput
from autotune.hardware.meter import Meter, Reading
from autotune.hardware.prometheus import MB, RemoteCard
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.records.backends import RUNNER_HOST
from autotune.serving.guest import SPEC_VARIABLE, Guest
from autotune.serving.process import Guarded, scratch_folder
from autotune.serving.remote import UNKNOWN_HOST, reach
from autotune.serving.server import Adapter, ConfigFailed, Deployment, Files, Servable, Totals
from autotune.serving.timeouts import LoadTimeouts
from autotune.serving.triton import Control, check_holds_gpu, triton_release, wire_for
from autotune.study.site import Gpu, Site
from autotune.study.spec import StudyFile

QUIET_S = 2.0
METRICS_LAG_S = 5.0  # Triton samples its GPUs every 2 s
SCRAPE_EVERY_S = 0.25
ENDINGS = ("success", "fail")  # of a request, in Triton's statistics


@dataclass(kw_only=True)
class AttachedDeployment(Deployment):
    read_totals: Callable[[], Totals]

    def totals(self) -> Totals:
        return self.read_totals()


class AttachedServer:
    trtexec = None

    def __init__(self, file: StudyFile, wanted: frozenset[str]) -> None:
        """Connect and check the server. `wanted` are the backends that the study could use."""
        spec = self._spec = file.study.server
        self._file, self._place, self._wanted = file, file.place("server.url"), wanted
        self._remote = reach(spec, file.place("server"))
        self._guest = Guest(self._remote, f"autotune_{uuid.uuid4().hex[:12]}", spec.load_timeout_s)
        self.hardware = UNKNOWN_HOST | {"url": spec.url}
        self.expect(None)
        self._traffic = self._others_requests(BadInput)
        try:
            self._guest.unload()
        except ConfigFailed as error:
            fix = "start it with --model-control-mode=explicit"
            raise BadInput(self._place, f"it will not load a model for us: {error}", fix) from None
        if not spec.allow_shared:
            time.sleep(QUIET_S)
            self._check_alone()

    def expect(self, model: Model | None, adapt: Adapter | None = None) -> None:
        study, remote, name = self._file.study, self._remote, self._guest.name
        keys = {
            "model": model and model.members,
            "shared_with": study.shared_with,
            "workload.repeats": study.workload.repeats,
        }
        if key := next((key for key, used in keys.items() if used), None):
            cause = "on an attached server only one model is tuned at a time, with no cache"
            raise BadInput(self._file.place(key), cause, "use a server that autotune starts")
        by_grpc = self._spec.protocol == "grpc" or (model and model.decoupled)
        requests = remote.grpc if by_grpc else remote.http
        if requests is None:
            cause = "the server's gRPC address is not known"
            raise BadInput(self._file.place("server.protocol"), cause, "give it in server.grpc_url")
        wire = wire_for(self._spec.protocol, requests.access, model, adapt)
        self.wire = replace(wire, encode=lambda _, tensors: wire.encode(name, tensors))
        self._control = Control(remote.http, name, self.wire, requests.address)

    @cached_property
    def software(self) -> dict[str, str]:
        return {"server": "attach", "triton": str(self._remote.http.metadata().get("version"))}

    @cached_property
    def site(self) -> Site:
        release = triton_release(self.software["triton"])
        return Site(0, backends=self._backends(), gpu=self._gpu(), own_python=False, triton=release)

    @contextlib.contextmanager
    def deploy(self, servable: Servable) -> Iterator[AttachedDeployment]:
        config, meter = pbtxt.for_measuring(servable.model.config_pbtxt, self._gpu_number), None
        if servable.on_gpu:
            read = self._card.read if self._card else lambda: Reading(time.monotonic())
            meter = Meter(read, Reading(time.monotonic(), used_mb=0), every_s=SCRAPE_EVERY_S)
        patience_s = self._patience_s(config)
        with self._visiting():
            began = time.monotonic()
            self._guest.load(config, _contents(servable.model.files), patience_s)
            self._control.prove(config, servable.request, patience_s)
            cold_start_s = round(time.monotonic() - began, 3)
            if meter and config.backend == RUNNER_HOST:
                check_holds_gpu(meter, 0, METRICS_LAG_S)
            known = self._control.inference, self.wire, patience_s, meter, cold_start_s
            yield AttachedDeployment(*known, read_totals=self._totals)

    def complete(self, config: pbtxt.ModelConfig, files: Files) -> pbtxt.ModelConfig:
        config = pbtxt.for_measuring(pbtxt.text(config), self._gpu_number)
        with self._visiting():
            self._guest.load(config, _contents(files), self._patience_s(config))
            return self._control.effective()

    def _patience_s(self, config: pbtxt.ModelConfig) -> float:
        """Return a load's timeout, always that of a first load, as uploads vary in speed."""
        return LoadTimeouts(self._spec.load_timeout_s).seconds(None, [config], bool(self.site.gpu))

    @contextlib.contextmanager
    def _visiting(self) -> Iterator[None]:
        """Remove our model from the server on exit, or when this process dies."""
        self._check_alone()
        spec = self._spec.model_dump_json(exclude_none=True)
        removal = [sys.executable, "-P", "-m", "autotune.serving.guest", self._guest.name]
        environment = os.environ | {SPEC_VARIABLE: spec}
        with Guarded([], scratch_folder(), environment, cleanup=removal) as watchdog:
            try:
                yield
            finally:
                try:
                    self._guest.leave()
                except AutotuneError:
                    watchdog.skip_cleanup()  # the watchdog's own try would fail too
                    raise
                watchdog.skip_cleanup()

    def _totals(self) -> Totals:
        self._check_alone()
        return self._control.totals()

    def _others_requests(self, fault: type[AutotuneError] = AutotuneError) -> dict[str, int]:
        """Return how many requests each model but ours has had so far, or raise `fault`."""
        try:
            models = self._remote.http.json("/v2/models/stats")["model_stats"]
            others = (model for model in models if model["name"] != self._guest.name)
            stats = {f"{m['name']} version {m['version']}": m["inference_stats"] for m in others}
            return {name: sum(int(stats[name][end]["count"]) for end in ENDINGS) for name in stats}
        except (ConfigFailed, KeyError, TypeError) as error:
            words = str(error) if isinstance(error, ConfigFailed) else "it is not a Triton"
            words = "it does not speak HTTP" if "BadStatusLine" in words else words
            fix = "check that Triton's HTTP port is there, and server.headers and server.ca_file"
            raise fault(self._place, f"cannot use {self._spec.url}: {words}", fix) from None

    def _check_alone(self) -> None:
        before, self._traffic = self._traffic, self._others_requests()
        busy = [name for name, count in self._traffic.items() if count > before.get(name, 0)]
        if busy and not self._spec.allow_shared:
            cause = f"the server has live traffic, to {busy[0]}, and tuning would saturate it"
            fix = "use an idle server, or accept that with 'server.allow_shared: true'"
            raise BadInput(self._place, cause, fix)

    def _backends(self) -> frozenset[str]:
        if self._spec.backends:
            return frozenset(self._spec.backends)
        try:
            with self._visiting():
                # A failed try leaves the server unready, and only a Python model can mend that.
                if not self._guest.has_backend(RUNNER_HOST):
                    return self._wanted - {RUNNER_HOST}
                others = sorted(self._wanted - {RUNNER_HOST})
                return frozenset({RUNNER_HOST, *filter(self._guest.has_backend, others)})
        except ConfigFailed as error:
            cause = f"its backends could not be found out: {error}"
            raise AutotuneError(self._place, cause, "list them in server.backends") from None

    @cached_property
    def _card(self) -> RemoteCard | None:
        metrics = self._remote.metrics
        if metrics is None:
            return None
        if self._spec.metrics_url:
            try:
                metrics.call("")
            except ConfigFailed as error:
                place = self._file.place("server.metrics_url")
                raise BadInput(place, str(error), "correct it, or leave it out") from None

        def scrape() -> str:
            try:
                return metrics.call("", timeout_s=2).decode(errors="replace")
            except ConfigFailed:
                return ""

        return RemoteCard(scrape)

    @property
    def _gpu_number(self) -> int:
        first = (self._spec.gpus or ("0",))[0]
        if not first.isdecimal():
            cause = "a running server knows its GPUs by number"
            raise BadInput(self._file.place("server.gpus"), cause, "give that, counting from 0")
        return int(first)

    @property
    def notes(self) -> Iterator[str]:
        if self._spec.allow_shared:
            yield "the server may have other traffic, which is then in these figures"
        if not (self._card and self._card.before) and self._spec.gpus != ():
            unmetered = "the server's metrics show no GPU, so its use is not recorded"
            no_gpu = "the server shows no GPU, so it is tuned for the CPU. If it has one"
            fix = "set server.metrics_url or 'server.gpus: 0'; if not, 'server.gpus: none'"
            yield f"{unmetered}: set server.metrics_url" if self.site.gpu else f"{no_gpu}, {fix}"

    def _serves_on_a_gpu(self) -> bool:
        http = self._remote.http
        with contextlib.suppress(ConfigFailed):
            names = (quote(model["name"]) for model in http.json("/v2/models/stats")["model_stats"])
            configs = (http.json(f"/v2/models/{name}/config") for name in names)
            return any(g.get("kind") == "KIND_GPU" for c in configs for g in c["instance_group"])
        return False

    def _gpu(self) -> Gpu | None:
        seen = self._card.before if self._card else {}
        if self._spec.gpus == () or not (seen or self._spec.gpus or self._serves_on_a_gpu()):
            return None
        if self._gpu_number >= len(seen) > 0:
            cause = f"the server has {len(seen)} GPU(s)"
            raise BadInput(self._file.place("server.gpus"), cause, "count them from 0")
        sizes = {counters.get("gpu_memory_total_bytes") for counters in seen.values()}
        size = sizes.pop() if len(sizes) == 1 else None
        only = next(iter(seen)) if len(seen) == 1 else None
        return Gpu(uuid=only, memory_mb=size and round(size / MB))


def _contents(files: Files) -> dict[str, bytes]:
    return {path: file.read_bytes() for path, file in files.items() if path != "config.pbtxt"}
