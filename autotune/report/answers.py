"""What a reader came for, in the words that the terminal, the page and Markdown all show: what to
deploy, what it gains and saves, what it costs in quality, how sure that is, and the risks."""

import math
from dataclasses import dataclass

from autotune.measure.confirm import confirming_probe
from autotune.ranking.concerns import counted
from autotune.ranking.replicas import fleet_for
from autotune.records import MAIN, Gain, Run, Trial
from autotune.records.sizing import Demand, Fleet
from autotune.report import text
from autotune.report.quality import missable_words
from autotune.report.text import LOWER_BOUND, figure, score_figure, sentence
from autotune.study.target import observed_ms

FEWEST_EXAMPLE_REPLICAS = 5  # with fewer, rounding up to whole replicas would distort the saving
NOTABLE_GAP_FACTOR = 1.1  # between the gain and the ratio of the two throughputs
QUESTIONS = {
    "deploy": "What do I deploy?",
    "gain": "What do I gain?",
    "saving": "What do I save?",
    "quality": "What does it cost in quality?",
    "evidence": "How sure is it?",
    "nearest miss": "What came closest?",
    "to relax": "What would change that?",
}
Words = tuple[str, list[str]]  # a headline, and the sentences under it


@dataclass(frozen=True)
class Answer:
    key: str
    headline: str
    detail: str

    @property
    def question(self) -> str:
        return QUESTIONS[self.key]


def answers(run: Run) -> list[Answer]:
    """Return the answers with which a run's result begins."""
    if miss := run.nearest_miss:
        found = {
            "deploy": ("Nothing yet", ["No config meets the study."]),
            "nearest miss": (f"Trial {miss.trial}", [f"{miss.config}: {miss.reason}."]),
            "to relax": ("Change the study", [f"You could {miss.relax}."]),
        }
    elif not run.front:
        more = [] if run.status == "running" else ["Run the study again to carry it on."]
        found = {"deploy": ("Not known yet", [f"The run's status is {run.status}.", *more])}
    else:
        winner = run.front[0]
        baseline = run.baseline or winner
        found = {
            "deploy": _choice(run, winner, baseline),
            "gain": _gain(run, winner, baseline),
            "saving": _saving(run, winner, baseline),
            "quality": _loss(winner, baseline),
            "evidence": _evidence(run, winner),
        }
    return [Answer(key, headline, " ".join(detail)) for key, (headline, detail) in found.items()]


def standing_risks(run: Run) -> list[str]:
    """List what could go wrong with any winner, even one whose run gave no warning."""
    if not run.front:
        return []
    winner = run.front[0]
    traffic = "It will carry less on slower hardware, or with larger inputs or burstier traffic."
    if winner.burst and not winner.burst.failure:
        traffic += f" {sentence(text.burst_words(winner.burst))}"
    missable = missable_words(winner.quality)
    return [traffic, sentence(missable)] if missable else [traffic]


def _choice(run: Run, winner: Trial, baseline: Trial) -> Words:
    config, given = winner.config, baseline.config
    trial = f"trial {winner.trial}" + ("" if run.pick == "throughput" else f", best by {run.pick}")
    if winner.is_baseline:
        return "Your model as it is", [f"That is the baseline: {config}."]
    replaced = f"It replaces the baseline, which is your model as given: {given}."
    if config.members:
        moved = [n for n, part in config.parts.items() if part != given.parts[n] and part.executes]
        names = ", ".join(run.conditions.model["name"] if name == MAIN else name for name in moved)
        headline = f"New settings for {names or run.conditions.model['name']}"
        return headline, [f"That is {trial}: {config}.", replaced]
    return str(config), [f"That is {trial}.", replaced]


def _times(ratio: float, least: float | None = None) -> str:
    """Format a ratio, with two decimals if it or the `least` that is shown with it is small."""
    return f"{ratio:.{1 if (least or ratio) >= 1.5 else 2}f}x"


def _is_within_noise(gain: Gain | None) -> bool:
    return gain is not None and not gain.at_least and gain.interval[0] <= 1 <= gain.interval[1]


def _gain(run: Run, winner: Trial, baseline: Trial) -> Words:
    rate, before = winner.throughput_rps or 0, baseline.throughput_rps
    carries = f"It carries {figure(rate)} requests/s within the target"
    if winner.is_baseline:
        return "No gain", [f"{carries}, and no other config did better by {run.pick}."]
    if not before:
        why = f"does not meet the study: {baseline.reason}" if baseline.reason else "is unconfirmed"
        detail = [f"The baseline {why}."]
        soaks = baseline.probes[-baseline.soak.attempts :] if baseline.soak else ()
        if baseline.failure == "target" and soaks and all(p.offered_rps > rate for p in soaks):
            detail.append("It had no soak at the winner's rate, so it may be no worse.")
        return f"{figure(rate)} requests/s within the target", detail
    detail = [f"{carries}, and the baseline {figure(before)}."]
    if run.pick == "memory":
        ours, theirs = figure(winner.memory_mb), figure(baseline.memory_mb)
        detail.append(f"It takes {ours} MB of memory, and the baseline {theirs}.")
    if run.gains and (over := run.gains.over_deployed):
        detail.append(f"Over the model that is deployed now, the gain is {text.gain_words(over)}.")
    if (ratio := text.gain_of(winner, run)) is None:
        return "Not known", [*detail, f"They do not compare, since {text.why_no_gain(run)}."]
    if not (found := winner.gain):
        return f"{_times(ratio)} the traffic", detail
    if found.at_least:
        return f"At least {_times(ratio)} the traffic", detail
    if abs(math.log(ratio * before / rate)) > math.log(NOTABLE_GAP_FACTOR):
        apart = f"Those two are {_times(rate / before)} apart, as their safety margins differ"
        detail.insert(1, f"{apart}: the gain compares the configs without any margin.")
    low, times, high = (_times(r, found.interval[0]) for r in sorted([ratio, *found.interval]))
    interval = f"95% interval {low} to {high}"
    if _is_within_noise(found):
        return f"No clear gain: {times} the traffic ({interval})", detail
    if rate / before * NOTABLE_GAP_FACTOR < found.interval[0]:  # lead with what can be planned by
        detail[1] = f"At their limits, without safety margins, they are {times} apart ({interval})."
        return f"{_times(rate / before)} the traffic, as confirmed", detail
    return f"{times} the traffic ({interval})", detail


def fleet(run: Run, trial: Trial, rps: float) -> Fleet:
    """Return the replicas of a confirmed config that a steady load takes, and a month's cost."""
    demand, price = Demand(peak_rps=rps, mean_rps=rps, source=""), _price(run)
    return fleet_for(demand, trial.throughput_rps or rps, trial.config.devices, 0, price)


def _price(run: Run) -> float | None:
    return run.conditions.hardware.get("price_per_hour")


def sized_rps(run: Run) -> tuple[float, bool]:
    """Return the load for which replicas are counted, and whether it is the study's own. If the
    study states none, it is a round number that takes several replicas of the winner."""
    winner = run.front[0]
    if load := winner.expected_load:
        return load.rps, True
    least = FEWEST_EXAMPLE_REPLICAS * (winner.throughput_rps or 1)
    return 10.0 ** math.ceil(math.log10(least)), False


def _saving(run: Run, winner: Trial, baseline: Trial) -> Words:
    (rps, is_stated), sides = sized_rps(run), (winner, baseline)
    # Where a replica takes several GPUs, it is the GPUs that are paid for.
    unit = "GPU" if any(trial.config.devices > 1 for trial in sides) else "replica"
    new, old = (fleet(run, trial, rps) for trial in sides)
    ours, theirs, cost, before = new.devices, old.devices, new.cost, old.cost
    load = (
        f"your {rps:,.10g} requests/s"
        if is_stated
        else f"an example load of {rps:,.10g} requests/s"
    )
    device = "GPU" if winner.config.uses_gpu else "machine"
    each = f" A replica is one {device} like the one measured." if unit == "replica" else ""
    price = f"at {_price(run) or 0:g} an hour for each {device}"
    if winner.is_baseline or not baseline.throughput_rps or ours == theirs:
        headline = "No saving" if baseline.throughput_rps else "Not known, as the baseline fails"
        alike = (
            ", as does the baseline" if baseline.throughput_rps and not winner.is_baseline else ""
        )
        detail = [f"It takes {counted(ours, unit)} for {load}{alike}.{each}"]
        return headline, detail + ([f"A month costs {figure(cost)}, {price}."] if cost else [])
    change = f"{abs(ours / theirs - 1):.0%} {'less' if ours < theirs else 'more'}"
    detail = [f"That is {change} hardware, for {load}.{each}"]
    headline = f"{counted(ours, unit)} instead of {theirs:,}"
    if cost and before:
        detail.append(f"A month costs {figure(cost)} instead of {figure(before)}, {price}.")
    if (ratio := text.gain_of(winner, run)) is None or _is_within_noise(winner.gain):
        detail.append("Do not count on that, since the gain is not established.")
        return f"Perhaps {headline}", detail
    if baseline.limited_by in LOWER_BOUND:
        detail.append("The baseline may carry more than was measured, and so may need fewer.")
    elif (winner.throughput_rps or 0) > NOTABLE_GAP_FACTOR * ratio * baseline.throughput_rps:
        fewer = math.ceil(old.replicas / ratio) * winner.config.devices
        detail.append(f"Going by the gain alone, which is lower, it would take {fewer:,}.")
    return headline, detail


def _loss(winner: Trial, baseline: Trial) -> Words:
    found = winner.quality
    if found.score is None or found.delta is None or found.interval is None:
        is_alike = winner.config.answers == baseline.config.answers
        alike = "It runs the same weights as the baseline, at the same precision."
        risk = alike if is_alike else "Its answers may differ from the baseline's."
        return "Not checked", ["The study has no evaluation set.", risk]
    score = score_figure(found.score)
    if winner.is_baseline:
        return "No loss", [f"Its {found.metric} is {score}, on {found.rows:,} rows."]
    is_passed = found.worst_verdict == "pass"
    if is_passed and found.interval == (0, 0) and not found.missable_share:
        return "No loss", [f"It gives the baseline's answers on all {found.rows:,} rows."]
    low, high = found.interval if found.higher_is_better else [-end for end in found.interval[::-1]]
    way = "" if found.higher_is_better else " (lower is better)"
    scores = f"{score}, and the baseline's {score_figure(found.score - found.delta)}"
    worst = f"at most {-low:.2g} worse" if low < 0 else "no worse"
    detail = [
        f"Its {found.metric}{way} is {scores}, on {found.rows:,} rows.",
        f"With 95% confidence it is {worst}, and quality.max_drop comes to {found.max_drop:.2g}.",
    ]
    if found.flipped_share:
        changed = figure(100 * found.flipped_share)
        detail.append(f"{changed}% of its answers change, for better or worse.")
    if not is_passed:
        return "Inconclusive: the loss may be too large", detail
    return "No measurable loss" if high >= 0 else "A loss that the study allows", detail


def _evidence(run: Run, winner: Trial) -> Words:
    probe, bound, detail = confirming_probe(winner), text.headline_bound(run), []
    if probe:
        name = bound.key.removesuffix("_ms").replace("_", " ")
        held = f"It held its throughput for {probe.seconds:.0f} s and {probe.requests:,} requests"
        detail.append(f"{held}, with a {name} of {figure(observed_ms(winner, bound))} ms.")
    if winner.soak and winner.soak.attempts > 1:
        tries = counted(winner.soak.attempts - 1, "higher rate")
        detail.append(f"Before that, it missed the target or came too close to it at {tries}.")
    faults = text.soak_faults(winner)
    if winner.is_soaked:
        clean = "It showed no stall, slowdown, leak or error."
        detail.append(sentence(f"but {'; '.join(faults)}") if faults else clean)
    if (margin := text.margin_share(winner)) >= 0.005 and winner.limited_by not in LOWER_BOUND:
        detail.append(
            f"For safety, its throughput is set {margin:.0%} below the rate that breaks the target."
        )
    if winner.gain:
        detail.append(f"The gain was {text.rounds_words(winner.gain)}.")
    given = None if winner.is_baseline or not run.baseline else confirming_probe(run.baseline)
    if is_rough := given and not given.proven:
        detail.append("The baseline's throughput is not proven, so the saving is rough.")
    if probe and not probe.proven:
        return "Not proven", [*detail, "That is not enough to prove the target."]
    if cause := LOWER_BOUND.get(winner.limited_by or ""):
        detail.append(f"It may carry more: {cause} ran out first.")
    if (verdict := winner.quality.worst_verdict) != "pass":
        return f"Its speed is confirmed, and its quality {verdict}", detail
    if faults:
        return "Confirmed, but with faults", detail
    return "Confirmed, though the saving is rough" if is_rough else "Confirmed", detail
