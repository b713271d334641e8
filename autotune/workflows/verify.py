"""autotune verify: sets a model that is being served against the export that it came from."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import BadInput
from autotune.export.manifest import Manifest, open_export
from autotune.load.generating import openai_wire
from autotune.model.source import EXAMPLES
from autotune.ops.verifying.answers import Examples, check_answers, exported_examples
from autotune.ops.verifying.connection import PATIENCE_S, Connection
from autotune.ops.verifying.contents import (
    ExportedModel,
    check_config,
    check_files,
    exported_models,
    listed,
)
from autotune.ops.verifying.timing import (
    FEWEST_REQUESTS,
    check_latency,
    check_speed,
    send_load,
    time_one,
)
from autotune.records import MEASURE, Probe
from autotune.records.verification import Check, Verification
from autotune.report.text import figure
from autotune.serving.live import LiveModel, Statistics
from autotune.serving.server import ConfigFailed, Deployment
from autotune.study.spec import MOST_RPS
from autotune.variants.launch import LAUNCH, Launch

LOAD_SECONDS, MOST_SECONDS = 10.0, 86_400
TIMING_PASSES = 3  # a cold or briefly disturbed model is slow in one pass; a slowed one, in all


@dataclass(frozen=True)
class VerifyOptions:
    rps: float | None  # of load to send
    seconds: float | None  # of that load, or else of watching the server's own traffic
    most_slowdown: float

    def __post_init__(self) -> None:
        if self.rps is not None and not 0 < self.rps <= MOST_RPS:
            fix = f"give requests a second, above 0 and up to {MOST_RPS:,}"
            raise BadInput("--rate", f"{self.rps:g} is not a rate", fix)
        if self.seconds is not None and not 0 < self.seconds <= MOST_SECONDS:
            fix = f"give more than 0, and up to {MOST_SECONDS:,}"
            raise BadInput("--seconds", f"{self.seconds:g} is out of range", fix)
        if self.rps and not 1 <= self.requests <= MEASURE.most_requests:
            cause = f"together they make {self.requests:,} requests"
            raise BadInput("--rate and --seconds", cause, f"make it 1 to {MEASURE.most_requests:,}")
        if not self.most_slowdown >= 1:
            cause = f"{self.most_slowdown:g} is not a factor of 1 or more"
            raise BadInput("--max-slowdown", cause, "give 2 to allow twice the time")

    @property
    def requests(self) -> int:
        return round((self.rps or 0) * (self.seconds or LOAD_SECONDS))


def verify(folder: Path, connection: Connection, options: VerifyOptions) -> Verification:
    return Verifier(folder, open_export(folder), connection, options).run()


@dataclass
class Verifier:
    """Runs the checks in turn. Each is passed over, with the reason, if what it needs is absent."""

    folder: Path
    manifest: Manifest
    connection: Connection
    options: VerifyOptions
    examples: list[Examples] = field(init=False, default_factory=list)
    deployment: Deployment | None = field(init=False, default=None)  # once it is known to answer
    probe: Probe | None = field(init=False, default=None)
    warnings: list[str] = field(init=False, default_factory=list)

    def run(self) -> Verification:
        manifest, models = self.manifest, exported_models(self.folder, self.manifest)
        self.examples = exported_examples(self.folder, manifest)
        if self.options.rps and self.is_of_prompts:
            cause = "an LLM's export does not hold the prompts that it was timed with"
            fix = "use 'autotune measure STUDY --rate R --set server.url=URL'"
            raise BadInput("--rate", cause, fix)
        if self.options.rps and EXAMPLES not in manifest.files:
            raise BadInput("--rate", "this export holds no requests to send", "export it again")
        try:
            served = list(
                self._on_openai() if LAUNCH in manifest.files else self._on_triton(models)
            )
        except ConfigFailed as error:
            raise self.connection.unusable(error) from None
        return Verification(
            model=manifest.name,
            url=self.connection.url,
            study=manifest.study,
            run=manifest.run,
            trial=manifest.measured.trial,
            config_id=manifest.measured.config_id,
            exported_at=manifest.exported_at,
            promised_rps=manifest.promised_rps,
            target=manifest.conditions.workload["target"],
            measured_on=manifest.measured_on,
            checks=(check_files(models), *served),
            probe=self.probe,
            warnings=tuple(self.warnings),
        )

    @property
    def is_of_prompts(self) -> bool:
        return bool(self.manifest.conditions.workload.get("tokens"))

    def payloads(self, model: str) -> list[bytes]:
        """Encode the examples for a model. Each is a sequence of its own, if it takes sequences."""
        if self.deployment is None:
            return []
        return [self.deployment.wire.encode(model, each) for each in self.examples[0].requests]

    def _on_triton(self, models: Sequence[ExportedModel]) -> Iterator[Check]:
        version, manifest = self.connection.triton_version(), self.manifest
        if (measured := manifest.conditions.software.get("triton")) not in (None, version):
            self.warnings.append(f"the server is Triton {version}; it was measured on {measured}")
        faults = list(filter(None, map(self._unserved, models)))
        if faults:
            yield Check(name="served", outcome="differs", words=listed(faults))
            if not all(self._is_ready(model.name) for model in models):
                return
        else:
            names = ", ".join(model.name for model in models)
            yield Check(name="served", outcome="ok", words=f"the server has {names} ready")
        configs = [self.connection.model(model.name).config() for model in models]
        yield check_config(list(zip(models, configs, strict=True)))
        yield self._answers(self.connection.deployment(manifest, configs))
        yield from self._timing(self.connection.model(manifest.name))
        if self.options.rps:
            yield self._load(self.options.rps)

    def _is_ready(self, name: str) -> bool:
        try:
            return bool(self.connection.model(name).versions())
        except ConfigFailed:
            return False

    def _unserved(self, model: ExportedModel) -> str | None:
        """Say why a request for this model would not reach the exported version, if so."""
        try:
            versions = self.connection.model(model.name).versions()
        except ConfigFailed as error:
            if not {"missing_model", "not_found"} & set(error.causes):
                raise
            return f"the server has not loaded {model.name} ({error})"
        if versions and model.version not in (None, versions[-1]):
            return f"requests for {model.name} go to version {versions[-1]}, not {model.version}"
        return None if versions else f"no version of {model.name} is ready"

    def _answers(self, deployment: Deployment | None) -> Check:
        if EXAMPLES not in self.manifest.files:
            words = (
                "this export holds no examples, as those of earlier releases do not: export again"
            )
        elif not self.examples:
            words = f"{EXAMPLES} is not as it was exported"
        elif deployment is None:
            words = "it streams, which needs gRPC: give --grpc-url"
        else:
            check = check_answers(self.examples, deployment)
            if check.figures or check.outcome != "differs":
                self.deployment = deployment
            return check
        return Check(name="answers", outcome="unchecked", words=words)

    def _timing(self, model: LiveModel) -> Iterator[Check]:
        """Judge speed and latency by the examples, or else by the traffic that the model has."""
        try:
            total = model.statistics()
            checks = self._by_examples(model) if self.deployment and not self.is_of_prompts else []
            if self.options.seconds and not self.options.rps:
                by_traffic = self._by_watching(model, self.options.seconds)
            else:
                by_traffic = self._by_totals(total)
        except ConfigFailed as error:
            words = f"it could not be timed: {error}"
            yield Check(name="speed", outcome="unchecked", words=words)
            yield Check(name="latency", outcome="unchecked", words=words)
            return
        for own, theirs in zip(checks or by_traffic, by_traffic, strict=True):
            if own.outcome == "unchecked" and theirs.outcome != "unchecked":
                own = theirs
            elif self.options.seconds and not self.options.rps:
                is_telling = theirs.outcome != "unchecked" and own.outcome != "differs"
                own = theirs if is_telling else own
            elif theirs.outcome == "differs" and own.outcome == "ok":
                fix = "--seconds 60 watches whether that is still so"
                self.warnings.append(f"on its traffic so far, {theirs.words}; {fix}")
            yield own

    def _judged(self, samples: Sequence[Statistics], span: str) -> list[Check]:
        latency = check_latency(samples, self.manifest.target, span)
        if self.is_of_prompts:
            words = "an LLM's time depends on the lengths of its prompts and answers"
        elif not self.manifest.as_measured:
            words = "it was exported with --native, and that backend was never timed: use --rate"
        else:
            return [check_speed(samples, self.manifest, self.options.most_slowdown), latency]
        return [Check(name="speed", outcome="unchecked", words=words), latency]

    def _by_examples(self, model: LiveModel) -> list[Check]:
        assert self.deployment
        for _ in range(TIMING_PASSES):
            samples = [time_one(model, self.deployment, each) for each in self.payloads(model.name)]
            checks = self._judged(samples, "during this check")
            if all(check.outcome != "differs" for check in checks):
                break
        return checks

    def _by_watching(self, model: LiveModel, seconds: float) -> list[Check]:
        before = model.statistics()
        time.sleep(seconds)
        done, promised = model.statistics().since(before), self.manifest.promised_rps
        if promised and (rps := done.requests / seconds) > promised:
            words = f"it carries {figure(rps)} requests/s, over the {figure(promised)} promised"
            self.warnings.append(f"{words}: add a replica")
        if done.failures:
            self.warnings.append(
                f"{done.failures:,} request(s) failed in the {seconds:g} s watched"
            )
        if done.requests < FEWEST_REQUESTS:
            words = f"only {done.requests} request(s) came in {seconds:g} s, too few to judge"
            self.warnings.append(f"{words}: raise --seconds, or send load with --rate")
            return self._untimed(words)
        return self._judged([done], f"in the {seconds:g} s watched")

    def _by_totals(self, total: Statistics) -> list[Check]:
        if total.requests < FEWEST_REQUESTS:
            words = f"it has had {total.requests} request(s) since it was loaded, too few to judge"
            return self._untimed(words)
        return self._judged([total], "since it was loaded")

    @staticmethod
    def _untimed(words: str) -> list[Check]:
        speed = Check(name="speed", outcome="unchecked", words=words)
        return [speed, speed.but(name="latency")]

    def _load(self, rps: float) -> Check:
        if self.deployment is None:
            words = "none was sent, since the examples could not be"
            return Check(name="load", outcome="unchecked", words=words)
        payloads, manifest = self.payloads(self.manifest.name), self.manifest
        self.probe, check = send_load(
            self.deployment, payloads, manifest, rps, self.options.requests
        )
        if any(part.response_cache for part in manifest.measured.config.parts.values()):
            self.warnings.append(
                "the load repeats a few requests, so the response cache answers it"
            )
        return check

    def _on_openai(self) -> Iterator[Check]:
        """Check an LLM's own server. The OpenAI API tells neither its flags nor its timings."""
        server, name = self.connection.remote.http, self.manifest.name
        try:
            names = [str(model["id"]) for model in server.json("/v1/models")["data"]]
        except (KeyError, TypeError):
            raise ConfigFailed(
                "crash", "its answer to /v1/models is not the OpenAI API's"
            ) from None
        try:
            name = Launch.model_validate_json((self.folder / LAUNCH).read_bytes()).model
        except (OSError, ValueError):
            self.warnings.append(f"{LAUNCH} cannot be read, so the model is taken to be {name}")
        if name not in names and len(names) != 1:  # an image may give its one model its own name
            words = f"the server has no {name}, but: {listed(names) or 'nothing'}"
            yield Check(name="served", outcome="differs", words=words)
            return
        name = name if name in names else names[0]
        yield Check(name="served", outcome="ok", words=f"the server has {name} ready")
        words = "the OpenAI API does not tell the flags that a server was started with"
        yield Check(name="config", outcome="unchecked", words=words)
        endpoint = self.manifest.conditions.workload["tokens"]["endpoint"]
        wire = openai_wire(endpoint, (), server.access, name)
        yield self._answers(Deployment(server.address, wire, PATIENCE_S))
        words = "the OpenAI API has no statistics: 'autotune measure' can time a running server"
        yield from self._untimed(words)
