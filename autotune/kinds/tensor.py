"""One model that takes tensors, perhaps in sequences, and perhaps answers in a stream."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn, Self

import numpy as np

from autotune.data.sets import read_sets
from autotune.errors import BadInput, suggest
from autotune.kinds.client_files import client_files
from autotune.kinds.defaults import quality_example, spelt_out
from autotune.kinds.implied import with_implied, with_labels
from autotune.kinds.kind import DEPLOYED_NAME, ROOM_TO_QUEUE, FirstStudy, ModelKind, as_caveats
from autotune.kinds.placing import as_variant, placed, with_server
from autotune.kinds.shapes import most_carried, with_padding, with_room
from autotune.kinds.space import asked_of, fit_space
from autotune.load.mix import Mix, Repeats
from autotune.load.payloads import encode_rotation
from autotune.load.schedule import Pattern
from autotune.load.sequences import Sequences
from autotune.load.stacking import make_stacker
from autotune.measure.bench import ServerBench
from autotune.measure.calibration import Idle
from autotune.measure.session import Load, Traits
from autotune.model.source import Model
from autotune.quality.classes import numbered
from autotune.quality.metrics import named_metrics, needs_of
from autotune.quality.setup import make_judge
from autotune.records import MAIN, Caveat, Config, Run, Trial, Variant
from autotune.records.knobs import knob_names
from autotune.search.space import Space
from autotune.serving.launched import LaunchedServer
from autotune.serving.process import run_command
from autotune.serving.regions import Region
from autotune.serving.server import TritonServer
from autotune.study.spec import StudyFile
from autotune.variants.backends import backend_named
from autotune.variants.builder import Builder
from autotune.variants.cache import Built
from autotune.variants.catalogue import NO_CALIBRATION, choose_variants, is_converted, mixes_of
from autotune.variants.opening import open_model, open_named
from autotune.variants.placement import as_given

FEWEST_DISTINCT = 64  # requests, to tell repeats from the rest
LLM_KEYS = {"prompt_tokens", "output_tokens", "shared_prefix", "max_tokens", "endpoint"}
SEQUENCE_KEYS = {"sequence_by", "sequence_length", "step_gap_ms"}


@dataclass(frozen=True)
class TensorModel(ModelKind):
    server: TritonServer

    @classmethod
    def claim(cls, file: StudyFile, open_for_triton: Callable[[], Model]) -> Model | None:
        return open_for_triton()

    @classmethod
    def owns(cls, config: Config) -> bool:
        return True

    @classmethod
    def other_models(cls, file: StudyFile, model: Model) -> dict[str, Model]:
        """Open the models that are served beside the main one, each before any that calls it."""
        check_member_names(file, model, {})
        return {}

    @classmethod
    def models_read(cls, file: StudyFile, model: Model) -> list[Model]:
        own = (variant.model for variant in file.study.variants.values())
        opened = (open_named(file, name, "model", model) for name in own)
        return [model, *cls.other_models(file, model).values(), *opened]

    @classmethod
    def prepare(cls, file: StudyFile, model: Model, pattern: Pattern) -> Self:
        file, implied, guesses = with_implied(file, model)
        model = with_labels(file, model)
        model, around, built, choice = with_server(file, model, cls.other_models(file, model))
        _check_keys(file, model)
        server, site, place = choice.server, choice.server.site, file.place("model")
        metrics = named_metrics(file)
        data = read_sets(
            file, model.inputs, model.stateful, needs_of(file, *metrics), model.conversion
        )
        if data.evaluation is not None:
            data = replace(data, evaluation=numbered(file, model, data.evaluation))
        carried = most_carried(model, data)
        model = with_padding(with_room(model, carried, place), data)
        built = {n: with_room(m, carried, file.place(f"variants.{n}")) for n, m in built.items()}
        main = placed(file, model, server, data.workload, place)
        own = [as_variant(file, n, m, model, server, data.workload) for n, m in built.items()]

        asked = asked_of(file, main, site.cores, data.evaluation is not None)
        calibrated = data.with_calibration()
        no_rows = NO_CALIBRATION if calibrated.calibration is None else None
        variants, left_out = choose_variants(model, main.given.variant, asked, site, no_rows)
        if not variants and not own:
            reasons = "; ".join(dict.fromkeys(out.reason for out in left_out))
            fixes = ["add a device, a backend or a precision that can run here", *choice.notes]
            cause = f"no variant is left ({reasons})"
            raise BadInput(file.place("search_space"), cause, "; ".join(fixes))
        is_static = any(v.quantization == "static" and is_converted(v, model) for v in variants)
        mixes = mixes_of(variants, model, asked)
        if is_static or any(asked.of(mix.backend).mixed_precision for mix in mixes):
            data = calibrated
        if data.calibration is not None and data.evaluation is not None:
            variants += mixes
        space, knob_notes = fit_space(file, asked, main, variants, own, site, data)
        sets = [rows for rows in (data.workload, *data.scored, data.calibration) if rows]
        notes = [*choice.notes, *(note for each in (main, *own) for note in each.notes)]
        data_notes = [*data.notes, *(note for rows in sets for note in rows.notes)]
        judge = make_judge(file, model, data, metrics)
        users = {each.given.variant: each.model for each in own}
        caveats = as_caveats(*notes, *guesses, *data_notes, *knob_notes)
        found = judge, server, str(choice), space, left_out, caveats
        job = cls(file, model, users, data, pattern, *found).with_members(around, carried)
        return replace(
            job, notes=(*job.notes, *_unchecked(file, model, job.space)), implied=implied
        )

    def with_members(self, others: dict[str, Model], carried: int) -> Self:
        """Add the other models' search spaces. `carried` is the most rows in one request."""
        return self

    @classmethod
    def export_warnings(cls, run: Run, trial: Trial, part: str) -> Iterator[str]:
        size = trial.config.parts[part].max_batch_size
        given = run.baseline.config.parts[part].max_batch_size if run.baseline else size
        if size and (size < given or not given):
            to = "" if part == MAIN else f" to {part}"
            yield f"a request{to} that carries more than {size} row(s) will now be refused"

    @property
    def traits(self) -> Traits:
        return Traits(simulated=not (self.model.stateful or self.model.decoupled))

    def client_files(self) -> dict[str, bytes]:
        return client_files(self.file, self.model, self.model, self.data, self.judge)

    def load(self) -> Load:
        workload, wire, rows = self.study.workload, self.server.wire, self.data.workload
        shared = self.study.server.shares_memory
        payloads = (
            self._in_shared_memory() if shared else encode_rotation(wire, self.model.name, rows)
        )
        # These two get no stacker: its request would be a step of a sequence, or a cache hit.
        if self.model.stateful:
            lengths = np.diff(rows.take(slice(len(payloads))).starts(), append=len(payloads))
            return self._load(Sequences(payloads, lengths, workload.step_gap_ms / 1e3))
        if workload.repeats:
            if len(distinct := list(dict.fromkeys(payloads))) < FEWEST_DISTINCT:
                cause = f"{len(distinct)} different requests are too few to tell repeats"
                fix = f"give at least {FEWEST_DISTINCT} in workload.inputs"
                raise BadInput(self.file.place("workload.repeats"), f"{cause} from the rest", fix)
            return self._load(Repeats(distinct, workload.repeats))
        return self._load(Mix(payloads), make_stacker(wire, self.model.name, rows))

    def _in_shared_memory(self) -> list[bytes]:
        """Put the workload in a region, and return the requests that point into it."""
        server, gpu, place = self.server, self.server.site.gpu, self.file.place("server.transport")
        transport = str(self.study.server.transport)
        if not isinstance(server, LaunchedServer):
            raise BadInput(
                place, "only a server that autotune starts is given a region", "remove it"
            )
        if transport.startswith("cuda") and not all(
            c.on_gpu for c in self.all_variants if c.executes
        ):
            raise BadInput(place, "some configs run on the CPU", "use system_shared_memory")
        rows, outputs = self.data.workload, self.model.outputs
        server.region = server.region or Region(
            transport, rows, outputs, gpu.uuid if gpu else None, place
        )
        return server.region.payloads(server.wire.name, self.model.name)

    def build(self, cache: Path, member: str, variant: Variant, timeout_s: float) -> Built:
        builder = Builder(cache, self.server.site, run_command, self.server.trtexec)
        own = self if member == MAIN else self.members[member]
        model, data, space = own.model, own.data, own.space
        if variant == space.baseline.variant or variant in self.own_variants:
            return builder.build(self.own_variants.get(variant, model), variant, timeout_s, True)
        if not backend_named(variant.backend).needs_shapes(variant):
            return builder.build(model, variant, timeout_s, False, data.calibration)
        sets = [data.workload, *data.scored]
        sizes = [variant.built_for] if variant.built_for else space.by_variant[variant].batch_sizes
        return builder.build_largest(model, variant, timeout_s, data.calibration, sets, sizes)

    def deployed(self, bench: ServerBench, folder: Path) -> Config:
        builder, parts = Builder(bench.cache, self.server.site, run_command), {}
        for name, built in bench.deployer.built.items():
            path = folder if name == MAIN else folder.with_name(name)
            model = open_model(str(path.absolute()), Path(), str(path))
            if name == MAIN:
                model = replace(model, calls=self.model.calls, members=self.model.members)
                like = self.model, self.server, self.data.workload
                found = as_variant(self.file, DEPLOYED_NAME, model, *like)
                model, parts[name] = found.model, found.given
            else:
                parts[name] = as_given(model, self.server.site, str(path)).but(name=DEPLOYED_NAME)
            variant = parts[name].variant
            built[variant] = builder.build(model, variant, self.study.budget.copy_s, as_given=True)
        return parts.pop(MAIN).but(members=parts)

    def first_study(self, lone: Idle) -> FirstStudy:
        columns = [f"{tensor.name} {list(tensor.shape)}" for tensor in self.model.inputs]
        examples = {"workload": "workload:\n  inputs: requests.npz"} | quality_example(columns)
        if own := self.model.conversion:
            holds = "its features" if own.is_tabular else "images" if own.image else "text"
            rows = "images/" if own.image else "rows.csv"
            examples = {"quality": f"quality:\n  data: {rows}    # {holds}, and any labels"}
        space = partial(spelt_out, self.space, self.model)
        return FirstStudy({"p99_ms": ROOM_TO_QUEUE * lone.latency_ms}, 10, examples, space)


def check_member_names(file: StudyFile, model: Model, members: dict[str, Model]) -> None:
    for name in file.study.search_space.members if file.study.search_space else ():
        if name not in (model.name, *members):
            fix = suggest(name, members) if members else "list a BLS model's in 'members'"
            raise BadInput(file.place(f"search_space.members.{name}"), "no such member", fix)


def _check_keys(file: StudyFile, model: Model) -> None:
    """Refuse the first key of a study that does not suit its model."""
    study, workload = file.study, file.study.workload

    def refuse(key: str, cause: str, fix: str = "leave it out") -> NoReturn:
        raise BadInput(file.place(key), cause, fix)

    if study.target.of_streams and not model.decoupled:
        fix = "bound the whole answer, as in 'p99_ms: 50'"
        refuse("target", "only a decoupled model answers in parts", fix)
    asks_http = "protocol" in study.server.model_fields_set and study.server.protocol == "http"
    if asks_http and model.decoupled:
        refuse("server.protocol", "a stream needs gRPC")
    if workload.repeats and (model.stateful or model.decoupled or study.shared_with):
        cause = "the cache is not measured for sequences, streams or a shared device"
        refuse("workload.repeats", cause)
    is_plain = not (model.stateful or model.decoupled or study.shared_with or workload.repeats)
    if study.server.shares_memory and not is_plain:
        refuse("server.transport", "it is not for sequences, streams, neighbours or a cache")
    if (keys := sorted(workload.model_fields_set & SEQUENCE_KEYS)) and not model.stateful:
        refuse(f"workload.{keys[0]}", "the model has no sequences")
    idle_us = [batcher.max_sequence_idle_microseconds or 1e6 for batcher in model.sequencers]
    if workload.step_gap_ms * 1e3 >= min(idle_us, default=math.inf):
        fix = "make it less than the model's max_sequence_idle_microseconds, by default 1 s"
        refuse("workload.step_gap_ms", "the server would end each sequence between its steps", fix)
    if study.variants and model.calls:
        refuse("variants", "a pipeline has none", "give it a study")
    for name in ("workload", "quality", "server", "search_space"):
        given = section.model_fields_set if (section := getattr(study, name)) else set()
        if keys := sorted(given & {*LLM_KEYS, *knob_names(taken_by="presets")}):
            fix = "leave it out, or set 'server.protocol: openai'"
            refuse(f"{name}.{keys[0]}", "this is for an LLM", fix)


def _unchecked(file: StudyFile, model: Model, space: Space) -> Iterator[Caveat]:
    """Yield caveats on what the run will not check, and refuse an unmeasurable objective."""
    study, parts = file.study, (space, *space.members.values())
    if "energy" in study.objectives and not any(all(v.on_gpu for v in p.variants) for p in parts):
        fix = "remove it, or keep search_space.device to gpu"
        raise BadInput(file.place("objectives"), "energy is measured on a GPU alone", fix)
    if study.quality is None:
        changed = (v.precision != p.baseline.precision or v.name for p in parts for v in p.variants)
        risk = ", though the study changes precision or weights" if any(changed) else ""
        words = f"quality is unchecked{risk}: set quality.data to check it"
        yield Caveat(words=words, topic="quality")
    has_gpu = space.baseline.uses_gpu or any(variant.on_gpu for variant in space.variants)
    if study.constraints.gpu_memory_mb and not has_gpu:
        yield Caveat(words="constraints.gpu_memory_mb has no effect, since configs run on the CPU")
