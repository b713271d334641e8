"""The models around a study's own: those that it calls, and those that share its device."""

import re
from dataclasses import dataclass, replace

from autotune.data.generated import generate_rows
from autotune.data.reading import read_rows
from autotune.data.rows import Rows
from autotune.data.sets import DataSets
from autotune.errors import BadInput, suggest
from autotune.kinds.defaults import default_search_space
from autotune.kinds.shapes import most_carried, with_room
from autotune.kinds.space import fit_space
from autotune.kinds.subject import PlacedModel
from autotune.model import pbtxt
from autotune.model.members import with_members
from autotune.model.placement import as_given
from autotune.model.source import Model, open_model
from autotune.records.run import LeftOut
from autotune.search.space import Space
from autotune.study.site import Site
from autotune.study.space import ModelSpace, SearchSpace
from autotune.study.spec import StudyFile
from autotune.variants.catalogue import choose_variants

NO_ROWS = "a stage's own inputs are not known, so it cannot be calibrated"


@dataclass(frozen=True)
class Member:
    model: Model
    data: DataSets  # a stage's are generated, and stand only for the shapes of its requests
    space: Space
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]


def open_members(file: StudyFile, model: Model) -> dict[str, Model]:
    """Each before any that calls it."""
    members = dict(model.members)
    for name, other in file.study.shared_with.items():
        place = file.place(f"shared_with.{name}")
        if name in (model.name, *members) or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            fix = "give it a name of its own, of letters, digits and _.-"
            raise BadInput(place, "it cannot be served under this name", fix)
        opened = with_members(open_model(other.model, file.path.parent, place), place)
        if (
            any(each.stateful or each.decoupled for each in (model, opened))
            or other.target.of_streams
        ):
            cause = "sequences and streams cannot be measured beside another model"
            raise BadInput(place, cause, "give each a study of its own")
        for inner in (n for n, m in opened.members.items() if members.get(n, m).hash != m.hash):
            raise BadInput(place, f"two models are named '{inner}'", "rename one")
        config = pbtxt.copy(opened.config)
        config.name = name
        members |= opened.members | {name: replace(opened, config=config)}
    space = file.study.search_space
    for name in (name for name in (space.members if space else ()) if name not in members):
        if name != model.name:
            fix = suggest(name, members) if members else "list a BLS model's in 'members'"
            raise BadInput(file.place(f"search_space.members.{name}"), "no such member", fix)
    return members


def asked_of(file: StudyFile, subject: PlacedModel, cores: int, judged: bool) -> ModelSpace:
    """The study's knobs are for every model, under those that it gives one by name."""
    study, name = file.study, subject.model.name
    asked = study.search_space or default_search_space(subject.given, study, cores, judged)
    assert isinstance(asked, SearchSpace)
    return asked.under(asked.members[name]) if name in asked.members else asked


def fit_member(file: StudyFile, model: Model, site: Site, judged: bool, carried: int) -> Member:
    """Only a model whose answers are `judged` may change its variant."""
    study, name = file.study, model.name
    neighbour = study.shared_with.get(name)
    place = file.place(f"shared_with.{name}" if neighbour else "model")
    data = DataSets(_requests(file, model), None, None, ())
    model = with_room(model, most_carried(model, data), place)
    space = study.search_space
    on_cpu = space is not None and space.of(model.backend).device == ("cpu",)
    subject = PlacedModel(model, as_given(model, site, f"{place}: {name}", on_cpu))
    asked = asked_of(file, subject, site.cores, judged and study.quality is not None)
    variants, left_out = choose_variants(model, subject.given.variant, asked, site, NO_ROWS)
    free = any(-1 in tensor.shape[1:] for tensor in model.inputs)
    unshaped = [v for v in variants if free and "tensorrt" in (v.backend, v.provider)]
    left_out += tuple(LeftOut(variant=v, reason="its shapes are not known") for v in unshaped)
    variants = tuple(v for v in variants if v not in unshaped)
    if not (judged and variants):
        variants, left_out = (subject.given.variant,), left_out if judged else ()
    fitted, notes = fit_space(
        file, asked, subject, variants, [], site, data, not neighbour, carried
    )
    own = space.members.get(name) if space else None
    if own and model.backend == "ensemble":
        notes.append("an ensemble has no knobs of its own: name its steps")
    if (own and own.response_cache) or (
        study.workload.repeats and model.config.response_cache.enable
    ):
        notes.append(
            "its response cache is off, since only that of the study's own model is measured"
        )
    if neighbour and not neighbour.inputs:
        notes.append(f"its requests are generated: set shared_with.{name}.inputs")
    return Member(
        model,
        data,
        fitted,
        tuple(out.but(member=name) for out in left_out if model.convertible),
        tuple(f"{name}: {note}" for note in (*data.workload.notes, *notes)) + model.notes,
    )


def _requests(file: StudyFile, model: Model) -> Rows:
    neighbour, seed = file.study.shared_with.get(model.name), file.study.seed
    if neighbour is None or neighbour.inputs is None:
        return generate_rows(model.inputs, seed)
    place = file.place(f"shared_with.{model.name}.inputs")
    return read_rows(neighbour.inputs, model.inputs, place).shuffled(seed)
