"""Brings a study's models together with a Triton that can run them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from autotune.data.rows import Rows
from autotune.errors import BadInput, require
from autotune.kinds.shapes import mean_carried
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.records import Config
from autotune.records.backends import RUNNER_HOST, backend_row
from autotune.serving.choice import ServerChoice, choose_server
from autotune.serving.numpy_guard import check_python_model
from autotune.serving.server import ConfigFailed, FellBack, Folder, Servable, Server, TritonServer
from autotune.study.spec import StudyFile
from autotune.variants.backends import all_backends, backend_named
from autotune.variants.opening import open_named
from autotune.variants.placement import as_given, leaves_device_open
from autotune.variants.rendering import render


@dataclass(frozen=True)
class PlacedModel:
    """A model, and the config that serves it as it is."""

    model: Model
    given: Config
    notes: tuple[str, ...] = ()


def with_server(
    file: StudyFile, model: Model, members: dict[str, Model]
) -> tuple[Model, dict[str, Model], dict[str, Model], ServerChoice]:
    """Choose a Triton. Return the model, its members and the user's variants, each with its config
    as that server completes it, and then the choice."""
    study = file.study
    own = {
        name: open_named(file, variant.model, f"variants.{name}", like=model)
        for name, variant in study.variants.items()
    }
    every = (model, *members.values())
    asked = study.search_space and (study.search_space.backend or ())
    readers = (backend.name for backend in all_backends() if backend.reads == model.backend)
    names = [name for name in readers if asked is None or name in asked]
    names += (each.backend for each in (*every, *own.values()))
    names += [RUNNER_HOST] if study.preprocess.serve else []
    wanted = frozenset(name for name in names if backend_row(name).executes)
    in_python = any(backend_named(m.backend).runs_user_code or m.needs_runner for m in every)
    choice = choose_server(file, in_python or study.preprocess.serve, wanted)
    server, place = choice.server, file.place("model")
    server.expect(model)
    completed = partial(_completed, server, study.server.onnx_default_batch)
    members = {name: completed(m, f"{place}: {name}") for name, m in members.items()}
    model = replace(completed(model, place), members={n: members[n] for n in model.members})
    server.expect(model)  # it may have turned out to be decoupled
    own = {name: completed(m, file.place(f"variants.{name}")) for name, m in own.items()}
    return model, members, own, choice


def _completed(server: TritonServer, default_batch: int | None, model: Model, place: str) -> Model:
    """Return the model with all that a Triton would add to its config if left to itself."""
    site, backend = server.site, backend_named(model.backend)
    if site.own_python:
        check_python_model(model, np.__version__)
    if as_given(model, site, place).runtime == "runner" and site.own_python:
        require(str(backend.package), backend.extra, place)
    if default_batch is not None:
        model = model.with_default_batch(default_batch)
    if model.config.input and model.config.output and not backend.may_complete(model):
        return model
    try:
        model, words = model.completed(server.complete(model.config, model.files)), ""
    except ConfigFailed as error:  # if its tensors are known, the baseline will show this fault
        words = f": {error}"
    if not (model.config.input and model.config.output):
        cause = f"inputs or outputs are not declared, and the server cannot find them out{words}"
        raise BadInput(place, cause, "list them in the model's config.pbtxt")
    return model


def asks_for_cpu(file: StudyFile, model: Model) -> bool:
    space = file.study.search_space
    return space is not None and space.of(model.backend).device == ("cpu",)


def placed(file: StudyFile, model: Model, server: Server, rows: Rows, place: str) -> PlacedModel:
    """Return the model with its untuned config, and notes on its device. A model that names no
    device gets the GPU, if it can use it and the study does not ask for the CPU."""
    site, space, notes = server.site, file.study.search_space, list(model.notes)
    prefer_cpu = asks_for_cpu(file, model)
    given = as_given(model, site, place, prefer_cpu)
    opened, backend = leaves_device_open(model), backend_named(model.backend)
    may_ignore_gpu = given.on_gpu and opened and backend.runs_user_code and not model.calls
    if may_ignore_gpu and _falls_back(model, given, server, rows):
        given = as_given(model, site, place, prefer_cpu=True)
        notes.append("the model puts nothing on the GPU, so it is tuned on the CPU")
    elif site.gpu and not given.on_gpu and not prefer_cpu:
        if opened:
            why = f"this {model.backend} has no CUDA support: {backend.cuda_fix}"
            notes.append(f"the GPU is not used, since {why}")
        elif model.convertible and not (space and space.device):
            notes.append("the model as given is for the CPU: 'search_space: gpu' tries the GPU too")
    on_cpu = [group.kind == group.KIND_CPU for group in model.config.instance_group]
    if given.on_gpu and any(on_cpu) and not all(on_cpu):
        notes.append("the model's CPU instances are left out: a throughput is of one device")
    if given.runtime == "runner" and not given.on_gpu and model.config.HasField("optimization"):
        notes.append("the runner ignores the 'optimization' block of config.pbtxt on the CPU")
    notes += backend.notes(model, given)
    if file.study.workload.repeats:
        given = given.but(response_cache=model.config.response_cache.enable)
    return PlacedModel(model, given.but(rows_per_request=mean_carried(model, rows)), tuple(notes))


def _falls_back(model: Model, given: Config, server: Server, rows: Rows) -> bool:
    """Say whether a model that is given the GPU computes on the CPU all the same."""
    request, text = server.wire.encode(model.name, rows.request(0)), render(model.config, given)
    try:
        with server.deploy(Servable(Folder(model.name, model.files, text), request, on_gpu=True)):
            return False
    except ConfigFailed as error:  # the baseline will show any other fault, with its place
        return isinstance(error, FellBack)


def as_variant(
    file: StudyFile, name: str, own: Model, of: Model, server: Server, rows: Rows
) -> PlacedModel:
    """Make the user's model `own` a variant of the model `of`, or raise if their tensors differ."""
    place, config = file.place(f"variants.{name}"), pbtxt.copy(own.config)
    takes = {tensor.name: tensor for tensor in own.inputs}
    gives = {tensor.name: tensor.datatype for tensor in own.outputs}
    odd = [t.name for t in own.inputs if t.name not in rows.columns and not t.optional]
    for sent in (tensor for tensor in of.inputs if tensor.name in rows.columns):
        taken, shapes = takes.get(sent.name), rows.shapes(sent.name)
        if not (taken and taken.datatype == sent.datatype and all(map(taken.fits, shapes))):
            odd.append(sent.name)
    odd += (t.name for t in of.outputs if gives.get(t.name) != t.datatype)
    if odd:
        cause = f"its tensor '{odd[0]}' is missing, or differs from the model's in type or shape"
        raise BadInput(place, cause, "build it with the model's own inputs and outputs")
    config.name = of.name
    found = placed(file, replace(own, config=config), server, rows, place)
    named = file.study.variants.get(name)
    precision = (named and named.precision) or found.given.precision
    return replace(found, given=found.given.but(name=name, precision=precision))
