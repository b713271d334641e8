"""What a kind of model provides. A new one is a subclass, and an entry in `kinds/__init__.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from autotune.data.sets import DataSets
from autotune.errors import AutotuneError
from autotune.hardware.host import usable_cores
from autotune.load.mix import Mix
from autotune.load.processes import Senders
from autotune.load.schedule import Pattern
from autotune.load.stacking import Stacker
from autotune.load.transport import Wire
from autotune.measure.bench import ServerBench
from autotune.measure.calibration import Idle
from autotune.measure.session import Load, Traits
from autotune.model.source import Model
from autotune.quality.judge import Judge
from autotune.records import Caveat, Config, LeftOut, Run, Trial, Variant, digest
from autotune.search.space import Space
from autotune.serving.choice import devices_of
from autotune.serving.server import ConfigFailed, Folder, Server
from autotune.study.spec import Study, StudyFile
from autotune.study.target import Target
from autotune.variants.cache import Built

DEPLOYED_NAME = "deployed"  # of the variant that a repository holds
ROOM_TO_QUEUE = 8  # a first target is this many times a lone request's latency


@dataclass(frozen=True)
class Member:
    """A model that the study's main model calls, or shares its device with."""

    model: Model
    data: DataSets  # a stage's are generated, and stand only for the shapes of its requests
    space: Space
    left_out: tuple[LeftOut, ...]
    notes: tuple[Caveat, ...]


@dataclass(frozen=True)
class FirstStudy:
    """What `autotune init` writes for a model."""

    target: dict[str, float]  # the least sensible milliseconds for each bound
    minutes: int
    examples: dict[str, str]  # commented lines, by key
    space: Callable[[Target], dict[str, Any]] | None = None


@dataclass(frozen=True)
class ModelKind(ABC):
    """A study that is checked and ready to run, with all that depends on its kind of model."""

    file: StudyFile
    model: Model
    own_variants: dict[Variant, Model]  # those that the user built
    data: DataSets
    pattern: Pattern
    judge: Judge | None
    server: Server
    launch: str  # which kind of server, and why
    space: Space
    left_out: tuple[LeftOut, ...]
    notes: tuple[Caveat, ...]
    members: dict[str, Member] = field(default_factory=dict)
    implied: dict[str, Any] = field(default_factory=dict)  # keys of `quality` for `init` to write

    adapt_wire: ClassVar[Callable[[Wire], Wire] | None] = None  # for its requests to a Triton

    @classmethod
    @abstractmethod
    def claim(cls, file: StudyFile, open_for_triton: Callable[[], Model]) -> Model | None:
        """Open and return the study's model if it is of this kind, or else return None."""

    @classmethod
    @abstractmethod
    def owns(cls, config: Config) -> bool:
        """Say whether a stored config is for this kind of model."""

    @classmethod
    @abstractmethod
    def prepare(cls, file: StudyFile, model: Model, pattern: Pattern) -> Self:
        """Check a study against its model, its data and its server, and fit its search space."""

    @classmethod
    def models_read(cls, file: StudyFile, model: Model) -> list[Model]:
        """List the models whose files another machine needs to run the study."""
        return [model]

    @classmethod
    def scratch_server(cls, file: StudyFile, model: Folder, config: Config) -> Server | None:
        """Return a temporary server in which to check an export, or None to use a Triton."""
        return None

    @classmethod
    @abstractmethod
    def export_warnings(cls, run: Run, trial: Trial, part: str) -> Iterator[str]:
        """Yield what the user should know before serving one model of an exported trial."""

    @abstractmethod
    def load(self) -> Load:
        """Encode the study's workload, as the load that the generator sends."""

    @abstractmethod
    def build(self, cache: Path, member: str, variant: Variant, timeout_s: float) -> Built:
        """Build a variant of the main model or of a member, or raise Unbuildable."""

    @abstractmethod
    def deployed(self, bench: ServerBench, folder: Path) -> Config:
        """Add a deployed model to the bench and return its config. It may raise BadInput or
        Unbuildable."""

    @abstractmethod
    def first_study(self, lone: Idle) -> FirstStudy:
        """Suggest the study that `autotune init` writes, from how long single requests took."""

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    def check_baseline(self, bench: ServerBench) -> None:
        """Make any further check that the model as given can serve the workload."""
        return

    def baseline_notes(self, bench: ServerBench) -> list[Caveat]:
        """List what `check_baseline` has learnt that the user should know."""
        return []

    def explain(self, error: ConfigFailed) -> AutotuneError | None:
        """Return this kind's own error for a failure of the baseline, or None for the usual one."""
        return None

    def client_files(self) -> dict[str, bytes]:
        """Return the files that an export has for the model's clients, by name."""
        return {}

    def token_conditions(self) -> dict[str, object] | None:
        """Describe the workload's token lengths for the run's conditions, if it has tokens."""
        return None

    @property
    def other_hashes(self) -> dict[str, str]:
        return {name: member.model.hash for name, member in self.members.items()}

    @property
    def hash(self) -> str:
        """Return one hash of the files of all the study's models."""
        others = self.other_hashes
        return digest([self.model.hash, others]) if others else self.model.hash

    @property
    def served_models(self) -> list[Model]:
        return [self.model, *(member.model for member in self.members.values())]

    @property
    def all_variants(self) -> list[Variant]:
        parts = (self.space, *self.space.members.values())
        return [variant for part in parts for variant in (part.baseline, *part.variants)]

    @property
    def devices(self) -> list[str]:
        """List the devices to lock. Beside a GPU, a pipeline's CPU stages do not count."""
        uses = {variant.on_gpu for variant in self.all_variants}
        kinds = {max(uses)} if self.members else uses
        return [device for on_gpu in kinds for device in devices_of(self.server, on_gpu)]

    @property
    def study(self) -> Study:
        return self.file.study

    def _load(self, mix: Mix, stacker: Stacker | None = None) -> Load:
        # The generator shares the host, so unless told otherwise it leaves half to the server. The
        # steps of a sequence must leave from one process.
        study, asked = self.study, self.study.workload.client_processes
        senders = Senders(asked or 1, asked or max(1, usable_cores() // 2))
        senders = Senders() if self.model.stateful else senders
        wire, timeout_s = self.server.wire, study.timeout_ms / 1e3
        return Load(wire, mix, self.pattern, study.goal, timeout_s, self.traits, senders, stacker)


def as_caveats(*notes: str | Caveat) -> tuple[Caveat, ...]:
    """Turn notes into caveats, without repeats. A plain string gets no topic."""
    return tuple(dict.fromkeys(Caveat(words=n) if isinstance(n, str) else n for n in notes))
