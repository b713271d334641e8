"""The seam between a run's decisions and a server. tests/virtual has the other implementation."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from autotune.log import activity, log
from autotune.measure.deployer import Deployer
from autotune.measure.examples import keep_examples
from autotune.measure.scoring import Scorer
from autotune.measure.session import Session
from autotune.quality.verdict import more_rows_may_decide
from autotune.records import Artifact, BatchedCheck, Config, Quality, Trial, Variant, digest
from autotune.serving.server import ConfigFailed, RequestRefused
from autotune.variants.cache import Built, mark_used


class Bench(Protocol):
    """Builds variants, deploys configs and scores them. A fault of a config raises ConfigFailed."""

    def build(self, member: str, variant: Variant, timeout_s: float) -> int | None:
        """Build one model's variant, or raise Unbuildable. Return its largest batch size, if it
        could not be built for all that were asked."""

    def artifact(self, config: Config) -> Artifact | None:
        """Describe the files that serve a config here, or return None if they are not built."""

    def retain(self, artifact: Artifact, store: str) -> None:
        """Keep an artifact's files in the cache until that store is pruned."""

    def open(self, config: Config, cold: bool = False) -> AbstractContextManager[Session]:
        """Deploy a config. With `cold`, it is loaded from nothing, to time its cold start."""

    def unload(self) -> None:
        """Take down what is deployed, so that the next config is loaded anew."""

    def scoring_seconds(self, config: Config) -> float:
        """Estimate how long scoring a config's variant takes, from a few of the rows."""

    def score(self, config: Config) -> Quality:
        """Return the quality of a config's variant, scored only once. Score the baseline first."""

    def score_batched(self, session: Session, brief: bool = False) -> BatchedCheck:
        """Score a deployed config's answers under concurrent load, where real batches form. A
        `brief` check may end on a few of the rows, if those do not fail."""


def has_files(bench: Bench, trial: Trial) -> bool:
    """Say whether a bench has the very files that a trial measured: two builds may differ."""
    ours, theirs = bench.artifact(trial.config), trial.artifact
    return bool(ours and theirs and ours.but(examples=None) == theirs.but(examples=None))


@dataclass
class ServerBench:
    """Builds, deploys and scores configs on a real server."""

    deployer: Deployer
    builder: Callable[[str, Variant, float], Built]
    scorer: Scorer
    neighbours: dict[str, Scorer]  # for the models that share the device
    cache: Path
    batcher_is_forced: bool  # the server adds a dynamic batcher to a config that has none
    client_files: dict[str, bytes] = field(default_factory=dict)  # kept with the examples
    kept: Path | None = None  # where answers are kept, for a run that is killed to carry on from
    _examples: dict[object, str] = field(default_factory=dict)
    _scores: dict[object, Quality] = field(default_factory=dict)

    def build(self, member: str, variant: Variant, timeout_s: float) -> int | None:
        built = self.deployer.built[member]
        if variant not in built:
            activity.debug(" ".join(filter(None, ("building", member, variant.label))))
            built[variant] = self.builder(member, variant, timeout_s)
        return built[variant].most_batch

    def artifact(self, config: Config) -> Artifact | None:
        artifact = self.deployer.artifact(config)
        examples = self._examples.get(config, self._examples.get(config.answers))
        return artifact and artifact.but(examples=examples)

    def retain(self, artifact: Artifact, store: str) -> None:
        mark_used(self.cache, store, artifact.cache_keys)

    @contextmanager
    def open(self, config: Config, cold: bool = False) -> Iterator[Session]:
        activity.debug("loading %s", config)
        with self.deployer.deployed(config, cold) as session:
            wants_own = session.load.traits.knobs_change_answers and config.answers in self._scores
            if wants_own and config not in self._examples:
                self._examples[config] = self._keep_examples(session)
            yield session

    def unload(self) -> None:
        self.deployer.take_down()

    def scoring_seconds(self, config: Config) -> float:
        with self.open(self._for_scoring(config)) as session:
            return self.scorer.seconds(session)

    def score(self, config: Config) -> Quality:
        if config.answers not in self._scores:
            served = self._for_scoring(config)
            with self.open(served) as session:
                self._ask_neighbours(Scorer.alone, session)
                files = digest(self.deployer.artifact(served))[:20]
                found = self.scorer.alone(session, self.kept and self.kept / files)
                may_pass = found.verdict != "fail" or more_rows_may_decide(found)
                if may_pass and not session.load.traits.knobs_change_answers:
                    self._examples[config.answers] = self._keep_examples(session)
            self._scores[config.answers] = self._decided(served, found)
        return self._scores[config.answers]

    def _decided(self, config: Config, found: Quality) -> Quality:
        """Score a variant and the baseline on ever more rows, while that may decide its verdict."""
        first = self.scorer.sheets.baseline
        while first and (count := self.scorer.rows_wanted(config, found)):
            try:
                if first.rows.count < count:
                    with self.open(first.config) as session:
                        self.scorer.extend_baseline(session, count)
            except ConfigFailed as error:  # that is no fault of this variant's
                where = f" on {error.place}" if isinstance(error, RequestRefused) else ""
                log.warning("no more rows are scored, since the baseline fails%s: %s", where, error)
                break
            with self.open(config) as session:
                found = self.scorer.further(session, count).but(batched=found.batched)
        return found

    def score_batched(self, session: Session, brief: bool = False) -> BatchedCheck:
        self._ask_neighbours(Scorer.batched, session)
        return self.scorer.batched(session, brief)

    def _keep_examples(self, session: Session) -> str:
        first = slice(session.load.traits.examples)
        rows = {s.name: s.rows.take(first) for s in (self.scorer, *self.neighbours.values())}
        return keep_examples(
            self.cache, session.deployment, rows, session.patience_s, self.client_files
        )

    def _for_scoring(self, config: Config) -> Config:
        """Choose the config on which to score a variant with no requests merging.

        Without a batcher, all its instances can score at once. With one, rows go one at a time,
        which on a GPU is still quicker than loading the variant a second time.
        """
        parts = config.parts.values()
        if config.uses_gpu and not any(p.queue_delay_us or p.response_cache for p in parts):
            return config
        if self.batcher_is_forced:
            return config.unbatched.but(dynamic_batching=config.dynamic_batching)
        return config.unbatched

    def _ask_neighbours(self, check: Callable[[Scorer, Session], object], session: Session) -> None:
        for name, scorer in self.neighbours.items():
            try:
                check(scorer, session)
            except ConfigFailed as error:
                raise ConfigFailed(error.failure, f"{name}: {error}") from None
