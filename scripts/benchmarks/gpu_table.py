"""Writes the GPU benchmark's results as Markdown, with the conditions that they hold under."""

from collections.abc import Iterator

from scripts.benchmarks.gpu_steps import Outcome
from scripts.benchmarks.gpu_studies import BASELINE_BATCH_SIZE

METHOD = f"""\
The baseline is the fp32 model, with dynamic batching of up to {BASELINE_BATCH_SIZE} requests and
all other defaults; its `config.pbtxt` is below. A throughput is a rate of Poisson arrivals
at which the target was confirmed, with the load generator on the same machine. The replay offers
the winner that rate again, in a new server and on a new schedule. The bare rate is the same saved
model in a PyTorch loop, at the winner's precision and its own best batch size, with its inputs
already on the device: it has no server, no copies and no target to meet."""
CREDITS = """\
BANKING77 is by Casanueva, Temčinas, Gerz, Henderson and Vulić (2020), under CC BY 4.0. The
photographs are scikit-learn's samples, from Flickr's danielbuechele and vultilion, under
CC BY 2.0."""
LOWER_BOUNDS = {"client": "the load generator", "budget": "the time to confirm it"}
GPU_FIGURES = (
    ("utilization", "{:.0%} busy"),
    ("peak_memory_mb", "{:,.0f} MB"),
    ("sm_clock_mhz", "{:,.0f} MHz"),
    ("power_w", "{:.0f} W"),
    ("joules_per_request", "{:.3g} J a request"),
)

Rows = Iterator[tuple[str, str]]


def _config(trial: dict) -> str:
    config = trial["config"]
    precision = "tf32 in convolutions" if config["provider"] == "cudnn" else config["precision"]
    return (
        f"{precision}, batch {config['max_batch_size']}, "
        f"delay {config['queue_delay_us']} us, {config['instance_count']} instance(s)"
    )


def _rate(rps: float) -> str:
    return f"{rps:,.0f}" if rps >= 100 else f"{rps:.3g}"


def _throughput(trial: dict) -> str:
    if trial["status"] == "infeasible":
        return f"none: {trial['reason']}"
    if trial["status"] != "confirmed":
        return f"not confirmed; its limit was estimated at {_rate(trial['limit_rps'])} requests/s"
    words = f"{_rate(trial['throughput_rps'])} requests/s, p99 {_p99(trial)}"
    if limit := LOWER_BOUNDS.get(trial["limited_by"]):
        words += f" (a lower bound, set by {limit})"
    return words


def _p99(measured: dict) -> str:
    p99_ms = measured["latency_ms"]["p99"]
    return "lost to errors" if p99_ms is None else f"{p99_ms:.1f} ms"


def _gpu_use(use: dict) -> str:
    words = [form.format(use[key]) for key, form in GPU_FIGURES if use.get(key) is not None]
    return ", ".join([*words, *(use.get("throttling") or ())])


def _trial_rows(role: str, trial: dict) -> Rows:
    yield role, _config(trial)
    yield f"{role}'s throughput", _throughput(trial)
    if trial.get("gpu"):
        yield f"{role}'s use of the GPU", _gpu_use(trial["gpu"])


def _gain(baseline: dict, winner: dict) -> str:
    if baseline["status"] == winner["status"] == "confirmed":
        return f"{winner['throughput_rps'] / baseline['throughput_rps']:.2f}x"
    return "none can be given without two confirmed throughputs"


def _quality(baseline: dict, winner: dict) -> str:
    before, after = baseline["quality"], winner["quality"]
    words = (
        f"{after['metric']} {before['score']:.4f} to {after['score']:.4f} "
        f"({after['delta'] or 0:+.4f}) on {after['rows']:,} rows: {after['verdict']}"
    )
    others = [f"{name} {score['score']:.4f}" for name, score in after["report"].items()]
    return "; ".join([words, *others])


def _replay(probe: dict) -> str:
    verdict = "missed"
    if probe["met_target"]:
        verdict = "held" if probe["proven"] else "held, though not with 99% confidence"
    return (
        f"{verdict}: p99 {_p99(probe)} at {_rate(probe['offered_rps'])} requests/s, "
        f"over {probe['requests']:,} requests with {probe['errors']} errors"
    )


def _rows(outcome: Outcome) -> Rows:
    """Yield the label and the text of each figure that was measured."""
    steps, baseline, winner = outcome.steps, outcome.baseline, outcome.winner
    if outcome.study:
        yield "target", f"p99 of {outcome.study['target']['p99_ms']} ms"
    if baseline:
        yield from _trial_rows("baseline", baseline)
    if baseline and winner:
        yield from _trial_rows("winner" if "run" in steps else "leading trial", winner)
        yield "gain", _gain(baseline, winner)
        yield "quality", _quality(baseline, winner)
    if "export" in steps:
        yield "export", "written, and its answers checked in a new server"
    if "measure" in steps:
        yield "replay", _replay(steps["measure"])
    if winner and (bare := steps.get("bare")):
        yield "bare rate", f"{_rate(bare['rps'])} rows/s, at batch {bare['batch_size']}"
        yield "winner's share of the bare rate", f"{winner['throughput_rps'] / bare['rps']:.1%}"
    if run := steps.get("run"):
        yield "confirmation", run["conditions"]["measurement"]["duration"]
        yield "search", f"{run['search_seconds']:.0f} s, stopped by: {run['stopped_by']}"
    if outcome.seconds:
        yield "failed steps", ", ".join(outcome.failures) or "none"
        yield "seconds", f"{sum(outcome.seconds.values()):.0f}"


def _table(rows: list[list[str]]) -> str:
    header, *body = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows)
    lines = (header, ["---"] * len(header), *body)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _summary(outcomes: dict[str, Outcome]) -> str:
    columns = [dict(_rows(outcome)) for outcome in outcomes.values()]
    # The fullest column sets the order of the rows.
    fullest_first = sorted(columns, key=len, reverse=True)
    labels = dict.fromkeys(label for column in fullest_first for label in column)
    body = [[label, *(column.get(label, "-") for column in columns)] for label in labels]
    return _table([["", *outcomes], *body])


def _machine(outcomes: dict[str, Outcome]) -> str:
    stored = [
        o.steps[step] for o in outcomes.values() for step in ("run", "trials") if step in o.steps
    ]
    if not stored:
        return "No run has stored its conditions."
    hardware, software = (stored[0]["conditions"][key] for key in ("hardware", "software"))
    host = f"{hardware['cores']} cores of {hardware['cpu']}"
    gpu = hardware.get("gpu")
    device = (
        f"One {gpu['name']} (driver {gpu['driver']}), with {host}" if gpu else f"No GPU; {host}"
    )
    return f"{device}. Software: {', '.join(f'{k} {v}' for k, v in software.items())}."


def _sweep(outcome: Outcome) -> str:
    """Say what the search space was, and which of its precisions the run did not reach."""
    space = outcome.study["search_space"]
    left_out = {x["variant"]["precision"] for x in outcome.steps.get("run", {}).get("left_out", ())}
    tried = {
        trial["config"]["precision"] for trial in outcome.trials if not trial["config"]["provider"]
    }
    knobs = "; ".join(f"{knob} {', '.join(map(str, values))}" for knob, values in space.items())
    words = f"Search space: {knobs}. Budget: {outcome.study['budget']['minutes']} minutes."
    if unavailable := [name for name in space["precision"] if name in left_out]:
        words += f" Not available here: {', '.join(unavailable)}."
    untried = [name for name in space["precision"] if name not in tried | left_out]
    if untried and outcome.trials:
        words += f" Not tried: {', '.join(untried)}."
    return words


def _journal(trials: list[dict]) -> str:
    rows = [["trial", "config", "throughput", "quality", "load (s)"]]
    for trial in trials:
        load_s = f"{trial['cold_start_s']:.1f}" if trial["cold_start_s"] else "-"
        verdict = trial["quality"]["verdict"]
        rows.append([str(trial["trial"]), _config(trial), _throughput(trial), verdict, load_s])
    return _table(rows)


def _details(model: str, outcome: Outcome) -> Iterator[str]:
    yield f"## {model}"
    if built := outcome.steps.get("build"):
        yield built["description"]
        yield f"```\n{built['config_pbtxt']}```"
    if outcome.study:
        yield _sweep(outcome)
    if outcome.trials:
        yield _journal(outcome.trials)
    if "report" in outcome.steps:
        yield f"The full report is [{model}.html]({model}.html)."
    # An export repeats the warnings of its run.
    warnings = dict.fromkeys(w for step in outcome.steps.values() for w in step.get("warnings", ()))
    notes = [f"- **{step} failed:** {reason}" for step, reason in outcome.failures.items()]
    notes += [f"- Warning: {warning}" for warning in warnings]
    if notes:
        yield "\n".join(notes)


def markdown(outcomes: dict[str, Outcome], device: str, seconds: float, finished: bool) -> str:
    """Return the page: one table of all the models, and then the details of each."""
    took = f"It took {seconds:.0f} s in all." if finished else f"Unfinished after {seconds:.0f} s."
    parts = [f"# autotune on a {device.upper()}", f"{_machine(outcomes)} {took}"]
    parts += [_summary(outcomes), METHOD]
    for model, outcome in outcomes.items():
        parts += _details(model, outcome)
    return "\n\n".join([*parts, "## Credits", CREDITS]) + "\n"
