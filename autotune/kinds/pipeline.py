"""Several models together: an ensemble or a BLS model with those that it calls, or neighbours that
share a device."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from autotune.data.generated import generate_rows
from autotune.data.reading import read_rows
from autotune.data.rows import Rows
from autotune.data.sets import DataSets
from autotune.errors import BadInput
from autotune.kinds.callees import with_members
from autotune.kinds.kind import FirstStudy, Member, as_caveats
from autotune.kinds.placing import PlacedModel, asks_for_cpu
from autotune.kinds.shapes import most_carried, with_room
from autotune.kinds.space import asked_of, fit_space
from autotune.kinds.tensor import TensorModel, check_member_names
from autotune.load.mix import Shares
from autotune.load.payloads import encode_rotation
from autotune.measure.calibration import Idle
from autotune.measure.session import Load, Traits
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.records import MAIN, Caveat, Config, LeftOut
from autotune.study.site import Site
from autotune.study.spec import StudyFile
from autotune.variants.backends import backend_named
from autotune.variants.catalogue import choose_variants
from autotune.variants.opening import open_named
from autotune.variants.placement import as_given

NO_ROWS = "a stage's own inputs are not known, so it cannot be calibrated"


@dataclass(frozen=True)
class Pipeline(TensorModel):
    @classmethod
    def claim(cls, file: StudyFile, open_for_triton: Callable[[], Model]) -> Model | None:
        model = with_members(open_for_triton(), file.place("model"), file.study.members)
        return model if model.members or file.study.shared_with else None

    @classmethod
    def owns(cls, config: Config) -> bool:
        return bool(config.members)

    @classmethod
    def other_models(cls, file: StudyFile, model: Model) -> dict[str, Model]:
        members = dict(model.members)
        for name, other in file.study.shared_with.items():
            place = file.place(f"shared_with.{name}")
            if name in (model.name, *members) or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
                fix = "give it a name of its own, of letters, digits and _.-"
                raise BadInput(place, "it cannot be served under this name", fix)
            opened = with_members(open_named(file, other.model, f"shared_with.{name}"), place)
            streams = any(each.stateful or each.decoupled for each in (model, opened))
            if streams or other.target.of_streams:
                cause = "sequences and streams cannot be measured beside another model"
                raise BadInput(place, cause, "give each a study of its own")
            if twice := [n for n, m in opened.members.items() if members.get(n, m).hash != m.hash]:
                raise BadInput(place, f"two models are named '{twice[0]}'", "rename one")
            config = pbtxt.copy(opened.config)
            config.name = name
            members |= opened.members | {name: replace(opened, config=config)}
        check_member_names(file, model, members)
        return members

    def with_members(self, others: dict[str, Model], carried: int) -> Self:
        site, called = self.server.site, self.model.members
        fit = partial(_fit_member, self.file, site, carried)
        members = {name: fit(model, judged=name in called) for name, model in others.items()}
        models = {name: member.model for name, member in members.items()} | {MAIN: self.model}
        spaces = {name: member.space for name, member in members.items()}
        baseline = self.space.baseline.but(members={n: own.baseline for n, own in spaces.items()})
        steps = {name: m.calls for name, m in models.items() if pbtxt.is_ensemble(m.config)}
        space = replace(self.space, baseline=baseline, members=spaces, steps=steps)
        left_out = [] if self.model.calls else list(self.left_out)
        left_out += (out for member in members.values() for out in member.left_out)
        notes = as_caveats(*self.notes, *(n for member in members.values() for n in member.notes))
        return replace(self, space=space, left_out=tuple(left_out), notes=notes, members=members)

    @property
    def traits(self) -> Traits:
        return Traits(simulated=False)

    def load(self) -> Load:
        if not (others := self.study.shared_with):
            return super().load()
        encoded = partial(encode_rotation, self.server.wire)
        theirs = {name: encoded(name, self.members[name].data.workload) for name in others}
        shares = [self.study.own_share, *(other.share for other in others.values())]
        return self._load(Shares(encoded(self.model.name, self.data.workload), theirs, shares))

    def first_study(self, lone: Idle) -> FirstStudy:
        return replace(super().first_study(lone), space=None)  # each model has its own default


def _fit_member(file: StudyFile, site: Site, carried: int, model: Model, judged: bool) -> Member:
    """Fit the search space to one member. Only one whose answers are judged may change variant."""
    study, name = file.study, model.name
    neighbour = study.shared_with.get(name)
    place = file.place(f"shared_with.{name}" if neighbour else "model")
    data = DataSets(_requests(file, model), None, None, ())
    model = with_room(model, most_carried(model, data), place)
    main = PlacedModel(model, as_given(model, site, f"{place}: {name}", asks_for_cpu(file, model)))
    asked = asked_of(file, main, site.cores, judged and study.quality is not None)
    variants, left_out = choose_variants(model, main.given.variant, asked, site, NO_ROWS)
    free = any(-1 in tensor.shape[1:] for tensor in model.inputs)
    unshaped = [v for v in variants if free and backend_named(v.backend).needs_shapes(v)]
    left_out += tuple(LeftOut(variant=v, reason="its shapes are not known") for v in unshaped)
    variants = tuple(v for v in variants if v not in unshaped)
    if not (judged and variants):
        variants, left_out = (main.given.variant,), left_out if judged else ()
    fitted, notes = fit_space(file, asked, main, variants, [], site, data, not neighbour, carried)
    own = study.search_space.members.get(name) if study.search_space else None
    if own and pbtxt.is_ensemble(model.config):
        notes.append("an ensemble has no knobs of its own: name its steps")
    is_cached = study.workload.repeats and model.config.response_cache.enable
    if is_cached or (own and own.response_cache):
        words = "its response cache is off, since only that of the study's own model is measured"
        notes.append(words)
    if neighbour and not neighbour.inputs:
        words = f"its requests are generated: set shared_with.{name}.inputs"
        notes.append(Caveat(words=words, topic="throughput"))
    named = (n.but(words=f"{name}: {n}") for n in as_caveats(*data.workload.notes, *notes))
    left_out = tuple(out.but(member=name) for out in left_out if model.convertible)
    return Member(model, data, fitted, left_out, as_caveats(*named, *model.notes))


def _requests(file: StudyFile, model: Model) -> Rows:
    neighbour, seed = file.study.shared_with.get(model.name), file.study.seed
    if neighbour is None or neighbour.inputs is None:
        return generate_rows(model.inputs, seed)
    place = file.place(f"shared_with.{model.name}.inputs")
    return read_rows(neighbour.inputs, model.inputs, place).shuffled(seed)
