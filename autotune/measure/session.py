"""Puts load on one deployment, and tells a slow server from a broken one."""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from scipy.special import bdtrc

from autotune.load.evidence import Rule
from autotune.load.generator import Timestamps
from autotune.load.mix import Mix, Traffic
from autotune.load.processes import Senders
from autotune.load.prompts import Prompts
from autotune.load.schedule import Pattern
from autotune.load.stacking import Stacker
from autotune.load.summary import Purpose, summarize
from autotune.load.transport import Ledger, Payloads, Wire
from autotune.measure.stages import with_server_side
from autotune.records import MAIN, MEASURE, Clock, Config, Failure, Probe
from autotune.serving.causes import causes_in
from autotune.serving.server import ConfigFailed, Deployment, RequestRefused, Totals
from autotune.simulation.curve import BatchTimes, pooled
from autotune.simulation.token_limit import MOST_REQUESTS, TokenSimulation
from autotune.study.arrays import Array
from autotune.study.target import Target


@dataclass(frozen=True)
class Traits:
    """How one kind of model must be measured. The defaults suit requests that take milliseconds."""

    simulated: bool = True  # the queue simulation models it, and its traffic
    by_steps: bool = False  # or else the simulation of continuous batching does
    warms_itself: bool = False  # its server warms up, so a request for each instance is enough
    lone_requests: tuple[int, int] = (5, 40)  # the fewest and the most that time it when idle
    ramp_rounds: int = 3  # requests for each one in flight, at each level of a ramp
    flat_levels: float = math.inf  # a ramp ends after so many levels in a row without a gain
    scored_under_load: bool = False  # scored only once, since row by row would take hours
    unjudged_rows: int = 32  # rows whose answers are compared, where the study has no metric
    examples: int = 8  # requests whose answers an export must repeat
    knobs_change_answers: bool = False  # if so, each config has examples of its own


@dataclass(frozen=True)
class Load:
    """A study's workload, ready to send."""

    wire: Wire
    mix: Mix
    pattern: Pattern
    target: Target
    timeout_s: float
    traits: Traits = Traits()
    senders: Senders = field(default_factory=Senders)
    stacker: Stacker | None = None  # where a request may be repeated within a larger one
    cache_tokens: Callable[[Config], float] = lambda _: math.inf  # what an LLM's KV cache holds

    def token_simulation(self) -> TokenSimulation | None:
        """Return the simulation of this traffic on an LLM server, or None if it is of no use."""
        if not (self.traits.by_steps and isinstance(self.mix, Prompts)):
            return None
        lengths, cycle = self.mix.sample(self.pattern), self.pattern.cycle
        schedule = self.pattern.schedule(1, max(MOST_REQUESTS, cycle), seed=0)
        return TokenSimulation(schedule, cycle, self.target.bounds, *lengths, self.cache_tokens)


class Session:
    """One config while it is deployed: sends it load, and reads what the server did."""

    def __init__(self, deployment: Deployment, config: Config, load: Load, clock: Clock) -> None:
        self.deployment, self.config, self.load, self.clock = deployment, config, load, clock
        self.warm = False
        self.cold_sizes: set[int] = set()  # batch sizes that the warm-up had no time for
        self.load_s = self.warmup_s = 0.0  # what starting and loading it took, and warming it
        self.patience_s = max(load.timeout_s, deployment.patience_s)
        self.simulated = load.traits.simulated and not config.response_cache
        self._totals = deployment.totals()

    @property
    def saturating_concurrency(self) -> int:
        """Return how many requests in flight give each instance a full batch while one waits."""
        instances, batch = self.config.most_instances, self.config.most_merged
        return min((instances + 1) * batch, max(MEASURE.most_in_flight, batch + instances))

    def memory_mb(self) -> tuple[float | None, float | None]:
        """Return what the server holds now, on the host and on the GPU."""
        meter = self.deployment.meter
        return self.deployment.memory_mb(), meter.held_mb() if meter else None

    def batches(self) -> BatchTimes:
        """Return the batches that ran since the last call, by their size in requests."""
        before, self._totals = self._totals, self.deployment.totals()
        ran: BatchTimes = {}
        for name, totals in (self._totals.models or {MAIN: self._totals}).items():
            for size, (total_ms, total) in totals.batches.items():
                earlier_ms, earlier = before.models.get(name, before).batches.get(size, (0.0, 0))
                if total > earlier:
                    times = (total_ms - earlier_ms) / (total - earlier), total - earlier
                    requests = max(1, round(size / self.config.rows_per_request))
                    ran = pooled(ran, {requests: times})
        return ran

    def closed(self, concurrency: Sequence[int], own: bool = False) -> Timestamps:
        """Send request i once fewer than `concurrency[i]` are in flight. With `own`, send only the
        requests for the study's own model."""
        mix, count = self.load.mix, len(concurrency)
        return self._closed(mix.own(count) if own else mix.unscheduled(count), concurrency)

    def counted(self, payload: bytes) -> int | None:
        """Send one request to an LLM, and return the tokens of its prompt, if the server tells."""
        stream = self._closed([payload], [1]).ledger.streams.get(0)
        return stream.prompt_tokens if stream else None

    def one_by_one(self, payloads: Payloads) -> None:
        """Send requests one at a time, so that none merge and the instances take turns."""
        self._closed(payloads, [1] * len(payloads))

    def run_batches(self, rows: int, longest: bool = False, alone: bool = False) -> None:
        """Run a batch of so many rows on each instance; with `alone`, never two at once.

        One request that carries the rows gives the exact size. A model or a server may refuse such
        a request, and then a burst of ordinary ones comes as near as it can.
        """
        config, stacker, instances = self.config, self.load.stacker, self.config.most_instances
        self.cold_sizes.discard(rows)
        if stacker and rows <= config.max_batch_size:
            may_merge = 2 * rows <= config.most_rows
            concurrency = [1 if alone or may_merge else instances] * instances
            request = stacker.batch(rows, longest)
            errors = self._closed([request], concurrency, checked=False).ledger.errors
            if not errors:
                return
            self._check_alive(errors)
        # Idle instances each take one request at once, and the rest then merge.
        burst = min(math.ceil(rows / config.rows_per_request), MEASURE.most_in_flight) + instances
        for _ in range(instances):
            self.closed([burst] * burst)

    def timed(self, schedule_ms: Array) -> Timestamps:
        """Send one of the workload's requests at each of these times, and return their timings."""
        traffic = Traffic(schedule_ms / 1e3, self.load.mix.own(count := len(schedule_ms)))
        times = self.deployment.client.open_loop(traffic, self.load.timeout_s, None, 0, 1, count)
        self._check_survived(times)
        return times

    def probe(
        self, rate: float, requests: int, seed: int, purpose: Purpose, rule: Rule | None = None
    ) -> tuple[Probe, Timestamps]:
        """Send load at one rate, and return its summary and times. It is repeated if it missed on
        batch sizes that were still cold, or if the GPU's state disturbed it, which is flagged."""
        probe, times = self._attempt(rate, requests, seed, purpose, rule)
        if not probe.met_target and (cold := self.cold_sizes & probe.batch_sizes.keys()):
            for rows in sorted(cold, reverse=True):
                self.run_batches(rows)
            self.batches()
            probe, times = self._attempt(rate, requests, seed, purpose, rule)
        if probe.disturbed:
            probe, times = self._attempt(rate, requests, seed, purpose, rule)
            return probe.but(repeated=True), times
        return probe, times

    def send(
        self, traffic: Traffic, rule: Rule | None, warmup: int = 0, checked: bool = True
    ) -> Timestamps:
        """Send traffic on its schedule. If `checked`, raise ConfigFailed when the config broke."""
        load, schedule, bound_s = self.load, traffic.schedule, self.load.target.longest_ms / 1e3
        in_flight = len(schedule) * bound_s / max(float(schedule[-1]), bound_s)
        connections = min(MEASURE.most_early_connections, int(in_flight))
        processes = load.senders.needed(_rate(schedule))
        client, rule = self.deployment.client, copy.deepcopy(rule)
        times = client.open_loop(traffic, load.timeout_s, rule, warmup, processes, connections)
        load.senders.learn(times)
        if checked:
            self._check_survived(times)
        return times

    def _check_survived(self, times: Timestamps) -> None:
        if times.ledger.errors:
            self._check_errors(times.ledger, len(times.ended))
            self.closed([1])  # waits out any backlog, or finds the hang

    def _attempt(
        self, rate: float, requests: int, seed: int, purpose: Purpose, rule: Rule | None
    ) -> tuple[Probe, Timestamps]:
        """Send one probe, and repeat it with more processes if the generator could not keep up."""
        load, bound_s = self.load, self.load.target.longest_ms / 1e3
        lead_in_s = max(MEASURE.lead_in_s, MEASURE.lead_in_bounds * bound_s)
        warmup = math.ceil(min(requests * MEASURE.lead_in_share, rate * lead_in_s))
        traffic = load.mix.traffic(load.pattern, rate, warmup + requests, seed)
        processes = load.senders.needed(_rate(traffic.schedule))
        meter, before = self.deployment.meter, self._totals_if_alive()
        with contextlib.ExitStack() as stack:
            readings = stack.enter_context(meter.sampling()) if meter else []
            times = self.send(traffic, rule, warmup, checked=purpose != "measure")
        probe = summarize(times, warmup, load.target, rate, seed, purpose, traffic.models)
        if probe.client_limited and load.senders.needed(_rate(traffic.schedule)) > processes:
            return self._attempt(rate, requests, seed, purpose, rule)
        gpu = meter.use(readings, probe.achieved_rps) if meter else None
        probe = with_server_side(probe, self.config, before, self._totals_if_alive(), times)
        return probe.but(gpu=gpu, disturbed=gpu and gpu.disturbance), times

    def _totals_if_alive(self) -> Totals | None:
        """Return the server's statistics, or None if it has died; failed requests will say why."""
        try:
            return self.deployment.totals()
        except ConfigFailed:
            return None

    def answers(self, payloads: Payloads, concurrency: Sequence[int]) -> list[bytes]:
        """Return the answer to each payload. A request that is shed or fails is resent alone."""
        ledger = self._closed(payloads, concurrency, keep=True, checked=False).ledger
        answers = dict(ledger.answers or {})
        self._check_alive(ledger.errors)
        for row in sorted(ledger.errors):
            answers[row] = self._answer_alone(payloads, row)
        self._check_errors(ledger, len(payloads))
        return [answers[row] for row in range(len(payloads))]

    def _answer_alone(self, payloads: Payloads, row: int) -> bytes:
        ledger = self._closed([payloads[row]], [1, 1], keep=True, checked=False).ledger
        if ledger.answers:
            return next(iter(ledger.answers.values()))
        self._check_alive(ledger.errors)
        refusal = RequestRefused("crash", ledger.errors[0])
        refusal.row = row
        raise refusal

    def _closed(
        self, payloads: Payloads, levels: Sequence[int], keep: bool = False, checked: bool = True
    ) -> Timestamps:
        stall_s = self.patience_s + self.config.queue_delay_us / 1e6
        times = self.deployment.client.closed_loop(payloads, levels, stall_s, keep)
        if times.cut_short:
            raise self._failure("hang", f"nothing was answered for {stall_s:g} s")
        if checked and times.ledger.errors:
            self._check_errors(times.ledger, len(levels))
        return times

    def _check_errors(self, ledger: Ledger, requests: int) -> None:
        self._check_alive(ledger.errors)
        failed = [ledger.errors[index] for index in sorted(ledger.refused - ledger.shed)]
        tolerated = max(MEASURE.tolerated_error_share, self.load.target.max_error_rate or 0)
        # Rare errors bunch now and then, and a run makes hundreds of short loops.
        if failed and bdtrc(len(failed) - 1, requests, tolerated) < MEASURE.error_chance:
            words = f"{len(failed)} of {requests} requests failed: {failed[0]}"
            self.deployment.last_words()  # puts the server's output into the run's log
            raise ConfigFailed("crash", words)

    def _check_alive(self, errors: dict[int, str]) -> None:
        # A dead instance is never restarted, though the others may answer nearly everything.
        for words in errors.values():
            if "dead" in causes_in(words):
                raise self._failure("crash", words)

    def _failure(self, failure: Failure, words: str) -> ConfigFailed:
        return ConfigFailed(failure, "; ".join(filter(None, (words, self.deployment.last_words()))))


def _rate(schedule: Array) -> float:
    return len(schedule) / max(float(schedule[-1]), 1e-6)
