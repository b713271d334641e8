"""A model in an ensemble that takes raw text or images, and answers with a label and a score."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from autotune.converters.cache import as_file
from autotune.data.sets import DataSets
from autotune.errors import BadInput, suggest
from autotune.kinds.client_files import CODE, classes_of, client_files, preprocess_files
from autotune.kinds.kind import FirstStudy, Member
from autotune.kinds.tensor import TensorModel
from autotune.load.schedule import Pattern
from autotune.measure.calibration import Idle
from autotune.measure.session import Traits
from autotune.model import pbtxt
from autotune.model.signature import Tensor
from autotune.model.source import Model
from autotune.quality.units import Units
from autotune.records import MAIN, Config
from autotune.records.backends import RUNNER_HOST
from autotune.search.choices import VariantLimits, make_choices
from autotune.search.space import Space
from autotune.serving.numpy_guard import check_python_model
from autotune.study.site import Site
from autotune.study.space import Knobs
from autotune.study.spec import StudyFile
from autotune.variants.placement import as_given

STEP_ROWS = 64  # the most that a step takes at once, unless the model takes more
PARTS = ("preprocess", "model", "postprocess")


@dataclass(frozen=True)
class Served(TensorModel):
    client: tuple[tuple[str, bytes], ...] = ()

    @classmethod
    def claim(cls, file: StudyFile, open_for_triton: Callable[[], Model]) -> Model | None:
        return open_for_triton() if file.study.preprocess.serve else None

    @classmethod
    def owns(cls, config: Config) -> bool:
        return False  # once it is stored, it is a pipeline like any other

    @classmethod
    def other_models(cls, file: StudyFile, model: Model) -> dict[str, Model]:
        return {}

    @classmethod
    def prepare(cls, file: StudyFile, model: Model, pattern: Pattern) -> Self:
        _check_study(file, model)
        config = pbtxt.copy(model.config)
        config.name = f"{model.name}_model"
        return super().prepare(file, replace(model, config=config), pattern)._wrapped(model.name)

    def _wrapped(self, name: str) -> Self:
        """Put the model, as it was prepared for tensors, between its two steps."""
        file, inner, data, site = self.file, self.model, self.data, self.server.site
        classes = classes_of(file, inner, data, self.judge)
        first = _first_step(f"{name}_preprocess", inner, data)
        steps = [first, inner, *_last_step(f"{name}_postprocess", inner, first, classes)]
        ensemble = _ensemble(name, steps, classes.get("output"))
        self.server.expect(ensemble)
        raw = _as_raw(data)
        members = {
            step.name: Member(
                step, data, self.space if step is inner else _space(file, step, site), (), ()
            )
            for step in steps
        }
        space = _space(file, ensemble, site)
        spaces = {step: member.space for step, member in members.items()}
        baseline = space.baseline.but(members={n: own.baseline for n, own in spaces.items()})
        judge = self.judge
        if judge and raw.evaluation:
            evaluation = replace(judge.evaluation, rows=raw.evaluation, corpus=raw.corpus)
            judge = replace(judge, evaluation=evaluation, units=Units(raw.evaluation))
        return replace(
            self,
            model=ensemble,
            data=raw,
            judge=judge,
            space=replace(space, baseline=baseline, members=spaces, steps={MAIN: tuple(members)}),
            members=members,
            left_out=tuple(out.but(member=inner.name) for out in self.left_out),
            client=tuple(client_files(file, ensemble, inner, data, self.judge).items()),
        )

    @property
    def traits(self) -> Traits:
        return Traits(simulated=False)

    def client_files(self) -> dict[str, bytes]:
        return dict(self.client)

    def first_study(self, lone: Idle) -> FirstStudy:
        return replace(super().first_study(lone), space=None)


def _check_study(file: StudyFile, model: Model) -> None:
    study, quality = file.study, file.study.quality

    def refuse(cause: str, fix: str = "remove it") -> NoReturn:
        raise BadInput(file.place("preprocess.serve"), cause, fix)

    if pbtxt.is_ensemble(model.config) or study.members or model.stateful or model.decoupled:
        refuse("only a single model, with no sequences or streams, is put in an ensemble")
    if study.shared_with or study.workload.repeats:
        refuse("it cannot be measured with shared_with or workload.repeats")
    task = model.conversion and model.conversion.task
    if task == "answering" or (quality and (quality.detection or quality.annotations)):
        refuse("spans of an answer, and boxes, are not worked out in an ensemble")
    if not (quality or study.workload.inputs):
        refuse("there are no texts or images to send", "set quality.data or workload.inputs")
    known = [f"{model.name}_{part}" for part in PARTS]
    for name in study.search_space.members if study.search_space else ():
        if name not in known:
            place = file.place(f"search_space.members.{name}")
            raise BadInput(place, "no such member", suggest(name, known))


def _as_raw(data: DataSets) -> DataSets:
    evaluation, corpus = (rows and rows.as_raw for rows in (data.evaluation, data.corpus))
    return replace(data, workload=data.workload.as_raw, evaluation=evaluation, corpus=corpus)


def _declare(
    config: pbtxt.ModelConfig, inputs: Iterable[Tensor], outputs: Iterable[Tensor]
) -> None:
    for entries, tensors in ((config.input, inputs), (config.output, outputs)):
        for tensor in tensors:
            data_type = f"TYPE_{tensor.datatype.replace('BYTES', 'STRING')}"
            dims = tensor.shape[1:] if config.max_batch_size else tensor.shape
            entries.add(name=tensor.name, data_type=data_type, dims=dims)


def _step(
    name: str, inner: Model, inputs: list[Tensor], outputs: list[Tensor], files: dict[str, bytes]
) -> Model:
    config, rows = pbtxt.empty(), inner.config.max_batch_size
    config.name, config.backend, config.max_batch_size = (
        name,
        RUNNER_HOST,
        rows and max(rows, STEP_ROWS),
    )
    config.instance_group.add(count=1, kind=pbtxt.Group.KIND_CPU)
    if rows:
        config.dynamic_batching.SetInParent()
    _declare(config, inputs, outputs)
    paths = {f"1/{file}": as_file(data) for file, data in files.items()}
    paths |= {"1/model.py": CODE / "step.py", "1/preprocess.py": CODE / "preprocess.py"}
    return Model(name, inner.path, None, 1, config, paths)


def _first_step(name: str, inner: Model, data: DataSets) -> Model:
    assert data.steps
    text = data.steps.settings.get("text")
    words = -1 if text and text["by_words"] else 1
    inputs = [Tensor(column, "BYTES", (1, words)) for column in data.workload.raw]
    outputs = [tensor for tensor in inner.inputs if not tensor.optional]
    outputs += [Tensor("word_starts", "INT32", (1, -1))] if words < 0 else []
    step = _step(name, inner, inputs, outputs, preprocess_files(inner, data, {}))
    return replace(step, packages=("tokenizers" if text else "pillow",))


def _last_step(name: str, inner: Model, first: Model, classes: dict[str, Any]) -> list[Model]:
    """Return the step that names the best class, of each row or of each word; or none."""
    scores = next((t for t in inner.outputs if t.name == classes.get("output")), None)
    starts = [tensor for tensor in first.outputs if tensor.name == "word_starts"]
    if scores is None or (len(scores.shape) > 2 and not starts):
        return []
    by_word = len(scores.shape) > 2
    inputs = [replace(scores, name="scores"), *(starts if by_word else ())]
    shape = 1, -1 if by_word else 1
    outputs = [Tensor("label", "BYTES", shape), Tensor("score", "FP32", shape)]
    outputs.append(replace(scores, name="all_scores"))
    settings = json.dumps({key: classes[key] for key in ("names", "each_alone")})
    return [_step(name, inner, inputs, outputs, {"classes.json": settings.encode()})]


def _ensemble(name: str, steps: Sequence[Model], scores: str | None) -> Model:
    """Join the steps. The ensemble gives the model's own outputs too, by which it is judged.

    The scores leave through the last step. Were they both its input and the ensemble's output,
    Triton would fail a request that asks for the label alone.
    """
    (first, inner, *last), config = steps, pbtxt.empty()
    config.name, config.platform = name, "ensemble"
    config.max_batch_size = inner.config.max_batch_size
    own = {tensor.name: tensor.name for tensor in inner.outputs}
    taken = [t.name for step in (inner, *last) for t in step.inputs if not t.optional]
    between = {tensor: f"{tensor} within" for tensor in taken}

    def join(step: Model, inputs: dict[str, str], outputs: dict[str, str]) -> None:
        added = config.ensemble_scheduling.step.add(model_name=step.name, model_version=-1)
        added.input_map.update({t.name: inputs[t.name] for t in step.inputs if t.name in inputs})
        added.output_map.update(
            {t.name: outputs[t.name] for t in step.outputs if t.name in outputs}
        )

    join(first, {tensor.name: tensor.name for tensor in first.inputs}, between)
    join(inner, between, own | ({str(scores): between["scores"]} if last else {}))
    named = []
    for step in last:
        names = {n: f"top_{n}" if n in own else n for n in ("label", "score")}
        join(step, between, names | {"all_scores": str(scores)})
        named = [replace(t, name=names[t.name]) for t in step.outputs if t.name in names]
    _declare(config, first.inputs, [*named, *inner.outputs])
    members = {step.name: step for step in steps}
    whole = Model(inner.source, inner.path, inner.revision, 1, config, {})
    return replace(whole, calls=tuple(members), members=members, conversion=inner.conversion)


def _space(file: StudyFile, model: Model, site: Site) -> Space:
    """Return the space of the ensemble or of a step. By default only the first step's instances
    are tuned, since decoding an image may take as long as the model does."""
    if site.own_python:
        check_python_model(model, np.__version__)
    given, space = as_given(model, site, file.place("preprocess.serve")), file.study.search_space
    counts = [count for count in (1, 2, 4, 8) if count <= max(2, site.cores // 2)]
    asked = Knobs.model_validate({"instance_count": counts} if "pillow" in model.packages else {})
    asked = space.members.get(model.name, asked) if space else asked
    limits = VariantLimits(lacks=frozenset({"response_cache", "rate_limiter", "priority"}))
    return Space(
        given, {given.variant: make_choices(given, asked, limits)[0]}, site.cores, model.name
    )
