"""What a config of a virtual model can really carry, found by sending it ten minutes of load.

It judges latencies by itself, and asks nothing of `autotune.measure`.
"""

import math
from functools import cache

import numpy as np

from autotune.load.schedule import Pattern
from tests.virtual.bench import MAX_DROP
from tests.virtual.server import VirtualServer
from tests.virtual.space import every_config

REPLAY_S = 600
GLANCE_S = 10  # is enough to see that a queue grows without end
RATES = (0.1, 10_000.0)
WITHIN = 1.005
WANDERINGS = 21  # courses of the machine's speed, on which a limit under drift is judged


def holds(model, config, rps, seed=0, loaded_at=0.0):
    """Say whether a fresh, warm deployment meets the target at that rate for ten minutes. The seed
    and the time place it in the machine's drift."""
    misses = _miss_shares(model, config, rps, REPLAY_S, seed, loaded_at)
    return all(share <= 1 - bound.quantile for bound, share in misses.items())


@cache
def true_limit(model, config):
    """Return the highest rate that holds when the machine does not drift, or 0 if the config is
    infeasible."""
    low, high = RATES
    while high / low > WITHIN:
        rate = math.sqrt(low * high)
        low, high = (rate, high) if _carries(model, config, rate) else (low, rate)
    return low if low > RATES[0] else 0.0


@cache
def best_config(model):
    """Return the config with the highest true limit, or None. Most configs take one glance."""
    best, limit = None, RATES[0]
    for config in reversed(every_config(model)):  # the largest first, since they tend to win
        if _carries(model, config, limit * WITHIN) and true_limit(model, config) > limit:
            best, limit = config, true_limit(model, config)
    return best


def best_limit(model):
    return true_limit(model, best) if (best := best_config(model)) else 0.0


@cache
def wandering_limit(model, config, drift):
    """Return the rate that holds for ten minutes half the time, on a machine that drifts."""
    drifting, high = model.but(drift=drift), 1.1 * true_limit(model, config)
    low = high / 3
    while high / low > WITHIN**2:
        rate = math.sqrt(low * high)
        held = sum(holds(drifting, config, rate, seed) for seed in range(WANDERINGS))
        low, high = (rate, high) if held > WANDERINGS / 2 else (low, rate)
    return low


def _carries(model, config, rps):
    parts, steady = config.parts, model.but(drift=0)
    return (
        all(stage.precision_of(parts[name]).builds for name, stage in model.stages.items())
        and model.accuracy_change(config) >= -MAX_DROP
        and config.most_instances < model.no_memory_at_instances
        and config.most_merged < min(model.crash_at_batch, model.wrong_at_batch)
        and max(_miss_shares(steady, config, rps, GLANCE_S).values()) < 0.8
        and holds(steady, config, rps)
    )


def _miss_shares(model, config, rps, seconds, seed=0, loaded_at=0.0):
    """Return, for each bound of the target, the share of requests that miss it."""
    study, count = model.study(), max(20, round(rps * seconds))
    arrivals = loaded_at + Pattern(study.workload.arrivals.burstiness).schedule(rps, count, seed)
    lengths, random = None, np.random.default_rng([seed, 3])
    if model.is_llm:
        stated = study.workload.prompt_tokens, study.workload.output_tokens
        lengths = np.transpose([each.draw(random, count) for each in stated]).tolist()
    server = VirtualServer(model.but(first_calls=0), config, seed, loaded_at)
    outcome, shares = server.play(arrivals, lengths), {}
    for bound in study.goal.bounds:
        late = _seconds(bound.measure, arrivals, outcome) > bound.ms / 1e3
        if bound.measure != "itl":
            late[list(outcome.errors)] = True
        shares[bound] = late.mean()
    return shares


def _seconds(measure, arrivals, outcome):
    streams = outcome.token_times
    match measure:
        case "latency":
            return outcome.ended - arrivals
        case "ttft":
            return np.array([times[0] for times in streams]) - arrivals
        case "tpot":
            return np.array([(times[-1] - times[0]) / max(1, len(times) - 1) for times in streams])
        case "itl":
            return np.concatenate([np.diff(times) for times in streams])
