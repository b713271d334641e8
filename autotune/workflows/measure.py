"""autotune measure: one probe of the baseline, or of a trial, at a rate that the user names."""

import contextlib
import math
from dataclasses import dataclass

from autotune.errors import AutotuneError, BadInput
from autotune.kinds import prepare
from autotune.kinds.baseline import baseline_must_work, open_bench, stored_deployer
from autotune.kinds.conditions import conditions
from autotune.kinds.kind import ModelKind, as_caveats
from autotune.measure.calibration import ramp
from autotune.measure.session import Session
from autotune.measure.sizing import fewest_to_prove
from autotune.ops.home import Home
from autotune.records import BASELINE, MEASURE, Conditions, Probe, Trial
from autotune.serving.server import ConfigFailed
from autotune.study.spec import MOST_RPS, StudyFile
from autotune.tuning.caveats import GPU_ADVICE

MOST_SECONDS = 86_400


@dataclass(frozen=True)
class Measured:
    probe: Probe
    trial: Trial
    conditions: Conditions
    warnings: tuple[str, ...]


def measure(
    file: StudyFile,
    home: Home,
    rate: float,
    seconds: float,
    trial_number: int | None,
    run_number: int | None,
    seed: int | None,
    wait_s: float,
) -> Measured:
    requests = _count_requests(rate, seconds)
    job = prepare(file)
    seed = job.study.seed if seed is None else seed
    warnings = [n.words for n in as_caveats(*job.data.notes) if n.topic == "throughput"]

    def probe(session: Session) -> Probe:
        with contextlib.suppress(ConfigFailed):  # the probe counts the errors, and shows the first
            ramp(session)
        found = session.probe(rate, requests, seed, "measure")[0]
        if found.errors and (words := session.deployment.last_words()):
            warnings.append(f"the server's last words: {words}")
        return found

    with home.measuring(job, wait_s):
        if trial_number is None:
            if run_number is not None:
                raise BadInput("--run", "it only says which run --trial is in", "add --trial N")
            bench = open_bench(job, home.variants)
            trial = Trial(trial=BASELINE, config=job.space.baseline)
            with baseline_must_work(job), bench.open(trial.config) as session:
                found = probe(session)
        else:
            trial = _stored_trial(job, home, run_number, trial_number)
            try:
                with stored_deployer(job, trial, home.variants).deployed(trial.config) as session:
                    found = probe(session)
            except ConfigFailed as error:
                raise AutotuneError(f"trial {trial_number}", str(error), "try another") from None

    if found.late_answers or found.unsent:
        late = f"{found.late_answers} more answers came after workload.timeout_ms"
        unsent = f"{found.unsent} requests timed out unsent"
        warnings.append(f"the server is overloaded: {late}, and {unsent}. Try a lower --rate")
    if found.disturbed:
        warnings.append(f"it was measured {found.disturbed}, twice: {GPU_ADVICE}")
    if found.client_limited:
        warnings.append("the generator lagged, so part of this latency is not the server's")
    if requests < (fewest := fewest_to_prove(job.study.goal)):
        enough = math.ceil(fewest / rate)
        warnings.append(f"{requests} requests cannot prove the target: use --seconds {enough}")
    duration = f"{found.requests} requests in {found.seconds:.1f} s"
    return Measured(found, trial, conditions(job, duration), tuple(warnings))


def _count_requests(rate: float, seconds: float) -> int:
    if not 0 < rate <= MOST_RPS:
        fix = f"give requests a second, above 0 and up to {MOST_RPS:,}"
        raise BadInput("--rate", f"{rate:g} is not a rate", fix)
    if not 0 < seconds <= MOST_SECONDS:
        raise BadInput("--seconds", f"{seconds:g} is out of range", f"give up to {MOST_SECONDS}")
    if not 1 <= rate * seconds <= MEASURE.most_requests:
        cause = f"together they make {rate * seconds:g} requests"
        raise BadInput("--rate and --seconds", cause, f"make it 1 to {MEASURE.most_requests:,}")
    return round(rate * seconds)


def _stored_trial(job: ModelKind, home: Home, run_number: int | None, number: int) -> Trial:
    with home.store() as store:
        run = store.find(job.study.name, run_number)
        trial = store.trial(run, number)
    if run.conditions.model["hash"] != job.hash:
        cause = f"it has changed since run {run.run}"
        raise BadInput(job.file.place("model"), cause, "run the study again")
    return trial
