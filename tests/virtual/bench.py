"""The `Bench` on a virtual server, and the clock that it moves."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from autotune.kinds.kind import DEPLOYED_NAME
from autotune.kinds.llm import Llm
from autotune.load.mix import Mix
from autotune.load.prompts import Prompts
from autotune.load.schedule import Pattern
from autotune.measure.session import Load, Session, Traits
from autotune.records import MAIN, MEASURE, Artifact, BatchedCheck, Clock, Quality, digest
from autotune.serving.server import ConfigFailed, Deployment, Totals
from autotune.variants.backend import Unbuildable
from tests.virtual.client import VirtualClient, encode_prompt
from tests.virtual.server import VirtualServer
from tests.virtual.space import baseline_of

SCORED_ROWS = 200
MAX_DROP, MARGIN = 0.01, 0.002  # the quality bar, and half the width of a delta's interval


class FakeClock(Clock):
    def __init__(self):
        self._now = 0.0

    def now(self):
        return self._now

    def sleep(self, seconds):
        self._now += seconds


class VirtualDeployment(Deployment):
    def __init__(self, server, clock):
        super().__init__(("virtual", 0), None, patience_s=60, cold_start_s=server.model.load_s)
        self._server, self._clock = server, clock
        self._batches = {name: defaultdict(lambda: (0.0, 0)) for name in server.model.stages}
        self._queue_ms = dict.fromkeys(server.model.stages, 0.0)

    @property
    def client(self):
        return VirtualClient(self._server, self._clock, self._count)

    def memory_mb(self):
        return self._server.memory_mb(self._clock.now())

    def totals(self):
        if self._server.model.is_llm:  # as an OpenAI server, it shows nothing of its batches
            return super().totals()
        each, requests = {}, self._server.requests
        for name, batches in self._batches.items():
            compute_ms = sum(size * ms for size, (ms, _) in batches.items())
            each[name] = Totals(dict(batches), requests, self._queue_ms[name], compute_ms)
        return each.get(MAIN) or Totals({}, requests, 0, 0, models=each)

    def _count(self, outcome):
        for name, seconds in outcome.queue_s.items():
            self._queue_ms[name] += seconds * 1e3
            starts, ends, sizes = outcome.batches[name].T
            for size in np.unique(sizes).astype(int).tolist():
                (ms, count), took = self._batches[name][size], (ends - starts)[sizes == size]
                self._batches[name][size] = ms + float(took.sum()) * 1e3, count + len(took)


class VirtualBench:
    """Serves a virtual model. A config named DEPLOYED_NAME is served by `deployed_model`."""

    def __init__(self, model, seed=0, deployed_model=None):
        self.model, self.seed, self.clock = model, seed, FakeClock()
        self.load, self._deployed_model = _load_of(model), deployed_model
        self._built = {(name, part.variant) for name, part in baseline_of(model).parts.items()}
        self._scores, self._session = {}, None

    def build(self, member, variant, timeout_s):
        if (member, variant) not in self._built:
            precision = self.model.stages[member].precision_of(variant)
            self.clock.sleep(max(0, min(precision.build_s, timeout_s)))
            if not precision.builds or precision.build_s > timeout_s:
                raise Unbuildable("its build ran out of time" if precision.builds else "it failed")
            self._built.add((member, variant))

    def artifact(self, config):
        parts = config.parts
        is_built = all((name, part.variant) in self._built for name, part in parts.items())
        if not (is_built or config.name == DEPLOYED_NAME):
            return None
        found = {
            name: Artifact(
                variant_key=part.label,
                files={"model": digest(self._model_of(config).stages.get(name))},
                requirements=(),
                config_pbtxt=str(part),
            )
            for name, part in parts.items()
        }
        return found.pop(MAIN).but(members=found)

    def retain(self, artifact, store):
        pass

    @contextmanager
    def open(self, config, cold=False):
        """As in a real run, a sound deployment stays up in case the next use is of its config."""
        last, self._session = self._session, None
        session = last if last and last.config == config else self._deploy(config)
        yield session
        self._session = session

    def unload(self):
        self._session = None

    def scoring_seconds(self, config):
        with self.open(config.unbatched) as session:
            session.closed([8] * 8)  # its first calls are slow
            return float(session.closed([8] * 8).ended.max()) / 8 * self.model.scored_rows

    def score(self, config):
        if config.answers not in self._scores:
            with self.open(config.unbatched) as session:
                seconds = session.closed([SCORED_ROWS] * SCORED_ROWS).ended.max()
            self.clock.sleep(float(seconds) * (self.model.scored_rows / SCORED_ROWS - 1))
            self._scores[config.answers] = self._quality(config)
        return self._scores[config.answers]

    def score_batched(self, session, brief=False):
        session.batches()
        seconds = float(session.closed([SCORED_ROWS] * SCORED_ROWS).ended.max())
        rows = min(self.model.scored_rows, SCORED_ROWS if brief else MEASURE.batched_rows)
        self.clock.sleep(seconds * max(0, rows / SCORED_ROWS - 1))
        largest = max(session.batches(), default=1)
        is_wrong = largest >= self._model_of(session.config).wrong_at_batch
        found = self._quality(session.config, -0.5 if is_wrong else 0)
        shown = found.model_dump(include={"score", "delta", "verdict"})
        return BatchedCheck(largest_batch=largest, rows=rows, **shown)

    def _model_of(self, config):
        return self._deployed_model if config.name == DEPLOYED_NAME else self.model

    def _deploy(self, config):
        model = self._model_of(config)
        self.clock.sleep(model.load_s)
        if config.most_instances >= model.no_memory_at_instances:
            raise ConfigFailed("load", "cannot allocate the weights")
        server = VirtualServer(model, config, self.seed, self.clock.now())
        session = Session(VirtualDeployment(server, self.clock), config, self.load, self.clock)
        session.load_s = model.load_s
        return session

    def _quality(self, config, further_change=0.0):
        model = self._model_of(config)
        score = model.accuracy + model.accuracy_change(config) + further_change
        delta = round(score - self.model.accuracy, 6)
        low, high = (delta - MARGIN, delta + MARGIN) if delta else (0, 0)
        return Quality(
            metric="accuracy",
            score=score,
            delta=delta,
            interval=(low, high),
            max_drop=MAX_DROP,
            rows=model.scored_rows,
            verdict="pass" if low >= -MAX_DROP else "fail" if delta < -MAX_DROP else "inconclusive",
        )


def _load_of(model):
    study = model.study()
    workload, mix, traits = study.workload, Mix([b"request"]), Traits()
    if model.is_pipeline:
        traits = Traits(simulated=False)
    elif model.is_llm:
        lengths = workload.prompt_tokens, workload.output_tokens
        mix = Prompts([b"4 2"], encode_prompt, (), *lengths)
        traits = replace(Llm.traits, by_steps=model.has_prior)
    pattern = Pattern(workload.arrivals.burstiness)
    return Load(None, mix, pattern, study.goal, study.timeout_ms / 1e3, traits)
