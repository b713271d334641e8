"""A study that has been checked against its model, its data and its server."""

from dataclasses import dataclass

from autotune.data.sets import DataSets
from autotune.kinds.members import Member
from autotune.load.schedule import Pattern
from autotune.model.source import Model
from autotune.quality.judge import Judge
from autotune.records.base import digest
from autotune.records.config import Variant
from autotune.records.run import LeftOut
from autotune.search.space import Space
from autotune.serving.choice import devices_of
from autotune.serving.server import Server
from autotune.study.arrays import Array
from autotune.study.lengths import Lengths
from autotune.study.recipe import Recipe
from autotune.study.spec import Study, StudyFile


@dataclass(frozen=True)
class Llm:
    recipes: dict[str, Recipe]  # by backend
    models: dict[Variant, Model]  # as each backend is given it, and the user's variants
    prompt_tokens: Lengths | Array  # an array is a trace's
    output_tokens: Lengths | Array

    def model_of(self, variant: Variant) -> Model:
        alike = (
            m
            for v, m in self.models.items()
            if (v.backend, v.name) == (variant.backend, variant.name)
        )
        return next(alike)


@dataclass(frozen=True)
class Prepared:
    file: StudyFile
    model: Model
    own_variants: dict[Variant, Model]
    data: DataSets
    pattern: Pattern
    judge: Judge | None
    server: Server
    launch: str  # which kind of server, and why
    space: Space
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]
    members: dict[str, Member]
    llm: Llm | None = None

    @property
    def devices(self) -> list[str]:
        """Those that it measures on. A pipeline's stages on the CPU do not make that one."""
        parts = (self.space, *self.space.members.values())
        uses = {v.on_gpu for part in parts for v in (part.baseline, *part.variants)}
        kinds = {max(uses)} if self.members else uses
        return [device for on_gpu in kinds for device in devices_of(self.server, on_gpu)]

    @property
    def hash(self) -> str:
        """Of all its models' files."""
        others = {name: member.model.hash for name, member in self.members.items()}
        for variant, model in self.llm.models.items() if self.llm else ():
            same = model.source == self.model.source  # whichever servers there are for it
            others["" if same else variant.label] = model.hash if model.files else model.source
        return digest([self.model.hash, others]) if others else self.model.hash

    @property
    def simulated(self) -> bool:
        return not (self.members or self.model.stateful or self.model.decoupled)

    @property
    def study(self) -> Study:
        return self.file.study
