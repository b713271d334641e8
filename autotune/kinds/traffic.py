"""A study's workload, as the load that the generator sends."""

import numpy as np

from autotune.errors import BadInput
from autotune.hardware.host import usable_cores
from autotune.kinds.prepared import Llm, Prepared
from autotune.load.mix import Mix, Repeats, Shares
from autotune.load.payloads import MOST_ROTATION_ROWS, encode_rotation
from autotune.load.processes import Senders
from autotune.load.prompts import Prompts
from autotune.load.sequences import Sequences
from autotune.load.stacking import make_stacker
from autotune.measure.session import Load

FEWEST_DISTINCT = 64


def make_load(job: Prepared) -> Load:
    study, asked = job.study, job.study.workload.client_processes
    # The generator shares the host, so unless told otherwise it leaves half to the server. The
    # steps of a sequence must leave from one process.
    most = asked or max(1, usable_cores() // 2)
    senders = Senders() if job.model.stateful else Senders(asked or 1, most)
    wire, stacker = job.server.wire, None
    # A stacked request would be a step of a sequence, a hit in the cache, or for one model alone.
    if not (job.llm or job.model.stateful or study.workload.repeats or study.shared_with):
        stacker = make_stacker(wire, job.model.name, job.data.workload)
    timeout_s = study.timeout_ms / 1e3
    return Load(
        wire, _mix(job), job.pattern, study.goal, timeout_s, senders, job.simulated, stacker
    )


def _mix(job: Prepared) -> Mix:
    study, wire, rows = job.study, job.server.wire, job.data.workload
    if job.llm:
        return _prompts(job, job.llm)
    payloads = encode_rotation(wire, job.model.name, rows)
    if job.model.stateful:
        lengths = np.diff(rows.take(slice(len(payloads))).starts(), append=len(payloads))
        return Sequences(payloads, lengths, study.workload.step_gap_ms / 1e3)
    if study.shared_with:
        others = {
            name: encode_rotation(wire, name, job.members[name].data.workload)
            for name in study.shared_with
        }
        shares = [study.own_share, *(other.share for other in study.shared_with.values())]
        return Shares(payloads, others, shares)
    if study.workload.repeats:
        distinct = list(dict.fromkeys(payloads))
        if len(distinct) < FEWEST_DISTINCT:
            cause = f"{len(distinct)} different requests are too few to tell repeats from the rest"
            fix = f"give at least {FEWEST_DISTINCT} in workload.inputs"
            raise BadInput(job.file.place("workload.repeats"), cause, fix)
        return Repeats(distinct, study.workload.repeats)
    return Mix(payloads)


def _prompts(job: Prepared, llm: Llm) -> Prompts:
    def encode(prompt: str, tokens: int) -> bytes:
        tensors = {"prompt": np.array([prompt], object), "tokens": np.array([tokens])}
        return job.server.wire.encode(job.model.name, tensors)

    rows = job.data.workload
    kept = range(min(len(rows), MOST_ROTATION_ROWS) * (rows.source != "generated"))
    texts = [rows.request(row)["prompt"].item().decode(errors="replace") for row in kept]
    shared = job.study.workload.shared_prefix or 0
    return Prompts(
        [encode("Count to ten.", 2)], encode, texts, llm.prompt_tokens, llm.output_tokens, shared
    )
