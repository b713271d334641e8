"""The GPU benchmark's input, deadlines, steps, table and models, all on the CPU."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from autotune.study.reader import read_study
from autotune.variants import runner
from scripts.benchmarks import gpu_commands, gpu_studies
from scripts.benchmarks.gpu_commands import Commands, StepFailed
from scripts.benchmarks.gpu_deadline import (
    LEAST_BUDGET_S,
    READING_S,
    STOPPING_S,
    budget_minutes,
    next_slot,
)
from scripts.benchmarks.gpu_input import BadInput, read_banking77, read_split
from scripts.benchmarks.gpu_steps import Job, Outcome
from scripts.benchmarks.gpu_table import markdown

SCRIPT = Path(__file__).resolve().parent.parent / "scripts" / "benchmark_gpu.py"
TOPICS = ("card", "transfer", "refund")

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def write_queries(folder):
    """Write both splits of a data set in which one word gives the intent away."""
    phrases = {"train.csv": ("where is my {}", "a {}, please", "{} now") * 30}
    phrases["test.csv"] = ("my {} please", "zebra {}", "{} " + "is " * 40)
    for name, forms in phrases.items():
        rows = [f'"{form.format(topic)}",{topic}' for form in forms for topic in TOPICS]
        (folder / name).write_text("\n".join(["text,category", *rows, ""]))
    return folder


def benchmark(*arguments, flags=()):
    command = [sys.executable, *flags, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_a_byte_order_mark_and_crlf_read_like_a_clean_file(tmp_path):
    text = 'text,category\n"two\nlines, £1",card\n\nNA,refund\n'
    (tmp_path / "clean.csv").write_bytes(text.encode())
    (tmp_path / "marked.csv").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    clean = read_split(tmp_path / "clean.csv")
    assert (clean.texts, clean.intents) == (["two\nlines, £1", "NA"], ["card", "refund"])
    assert read_split(tmp_path / "marked.csv") == clean


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "test.csv: it cannot be read"),
        (b"", "test.csv: it has no column 'text'"),
        (b"text,label\na,card\n", "test.csv: it has no column 'category'"),
        (b"text,category\n", "test.csv: it has no rows"),
        (b"text,category\na,card\nb\n", "test.csv:3: this is not one text"),
        (b"text,category\na,b,card\n", "test.csv:2: this is not one text"),
        (b'text,category\n"a,card\n', "test.csv: it is not CSV"),
        (b"text,category\n\xff,card\n", "test.csv: it is not CSV in UTF-8"),
        (b"text,category\na,loan\n", "test.csv: train.csv has no category 'loan'"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, words):
    (write_queries(tmp_path) / "test.csv").unlink()
    if content is not None:
        (tmp_path / "test.csv").write_bytes(content)
    with pytest.raises(BadInput, match=f"{words}.*\nfix: "):
        read_banking77(tmp_path)


def test_bad_input_exits_with_2_and_leaves_earlier_results(tmp_path):
    data, output = write_queries(tmp_path), tmp_path / "out"
    output.mkdir()
    (output / "results.md").write_text("earlier")
    refusals = {
        "absent: there is no such folder": benchmark(data / "absent", "--output", output),
        "--minutes: nan is out of range": benchmark(data, "--output", output, "--minutes", "nan"),
        # These flags hide every installed package.
        "has no torch": benchmark(data, "--output", output, flags=("-S", "-E")),
    }
    for words, done in refusals.items():
        assert done.returncode == 2
        assert re.fullmatch(f"error: .*{words}.*\nfix: .+\n", done.stderr)
    assert (output / "results.md").read_text() == "earlier"


@pytest.mark.slow
def test_an_unwritable_output_and_an_absent_gpu_are_bad_input(tmp_path, torch):
    data = write_queries(tmp_path)
    done = benchmark(data, "--output", data / "test.csv" / "out")
    assert done.returncode == 2 and "out: it cannot be written" in done.stderr
    done = benchmark(data, "--output", tmp_path / "out", "--device", "gpu")
    assert done.returncode == 2 and "finds no GPU\nfix: " in done.stderr


@pytest.mark.parametrize("first_takes_s", [5, 250, 10_000])
def test_both_models_get_time_and_end_by_the_deadline(first_takes_s):
    first = next_slot(1000, 1540, models_left=2)
    now = min(1000 + first_takes_s, first.end)
    second = next_slot(now, 1540, models_left=1)
    assert first.aim == pytest.approx(1270, abs=5) and first.aim < first.stop_study_at
    assert 1530 < second.end < 1540 and second.end - now > 540 / 3
    for slot in (first, second):
        assert slot.aim <= slot.stop_commands_at <= slot.end - STOPPING_S
        assert slot.stop_study_at + STOPPING_S + READING_S <= slot.stop_commands_at


def test_a_budget_shrinks_with_the_time_left_and_with_slow_starts():
    slot = next_slot(0, 540, models_left=1)
    assert budget_minutes(30, slot, 5) - budget_minutes(90, slot, 5) == pytest.approx(1)
    # Export, replay and the bare loop each start PyTorch once more.
    assert budget_minutes(30, slot, 5) - budget_minutes(30, slot, 25) > 3 * 20 / 60
    assert budget_minutes(600, slot, 5) == pytest.approx(LEAST_BUDGET_S / 60, abs=0.01)


@pytest.fixture
def commands(tmp_path):
    return Commands(tmp_path / "log", dict(os.environ), time.monotonic())


def test_a_command_gives_its_json_or_its_last_words(commands):
    later = time.monotonic() + 300
    assert commands.python(later, "-c", "print('{\"a\": 1}'); exit(3)") == {"a": 1}
    with pytest.raises(StepFailed, match=r"exited with 1: OSError: no disk$"):
        commands.python(later, "-c", "raise OSError('no disk')")
    with pytest.raises(StepFailed, match=r"exited with 1: error: a; fix: b$"):
        commands.python(later, "-c", r"exit('loading\nerror: a\nfix: b')")
    with pytest.raises(StepFailed, match="printed no JSON"):
        commands.python(later, "-c", "print('hello')")
    with pytest.raises(StepFailed, match="no time was left"):
        commands.python(time.monotonic(), "-c", "print('{}')")
    with pytest.raises(StepFailed, match="stopped at its deadline"):
        commands.python(time.monotonic() + 0.5, "-c", "import time; time.sleep(30)")


@pytest.mark.parametrize(
    ("handler", "patience_s", "code"), [("lambda *_: exit(5)", 60, 5), ("signal.SIG_IGN", 0.1, -9)]
)
def test_a_late_process_is_interrupted_and_only_then_killed(handler, patience_s, code):
    program = f"import signal, time; signal.signal(2, {handler}); print(); time.sleep(120)"
    with subprocess.Popen([sys.executable, "-uc", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        gpu_commands.stop(process, patience_s)
        assert process.returncode == code


@pytest.mark.parametrize(("model", "device"), gpu_studies.SIZES)
def test_autotune_reads_each_study(tmp_path, model, device):
    path = gpu_studies.write_study(tmp_path, gpu_studies.study(model, device, 2.5))
    study = read_study(path).study
    assert (study.name, study.server.launch, study.budget.minutes) == (model, "embedded", 2.5)
    assert (study.budget.rounds, study.budget.soak_s) == (0, {"gpu": 22, "cpu": 0}[device])
    assert set(study.search_space.precision) == {"fp32", "tf32", "fp16", "bf16"}


GPU = {"uuid": "GPU-1", "name": "NVIDIA L4", "driver": "580.1"}
CONDITIONS = {
    "hardware": {"cpu": "a CPU", "cores": 8, "gpu": GPU},
    "software": {"triton": "2.51.0", "torch": "2.11.0"},
    "measurement": {"duration": "each throughput confirmed on 9,000 requests over 5 s"},
}


def trial(number, precision, rps, status="confirmed", **fields):
    """Return the fields that the benchmark reads of a trial in autotune's JSON."""
    confirmed, delta = status == "confirmed", -0.002 * number
    knobs = {"max_batch_size": 32, "queue_delay_us": 0, "instance_count": number + 1}
    quality = {"metric": "accuracy", "score": 0.9 + delta, "delta": delta, "rows": 3080}
    return {
        "trial": number,
        "config": {"precision": precision, "provider": None, **knobs},
        "status": status,
        "throughput_rps": rps if confirmed else None,
        "latency_ms": {"p99": 12.34} if confirmed else None,
        "limit_rps": rps * 1.1,
        "limited_by": "target",
        "cold_start_s": 11.0,
        "quality": quality | {"verdict": "pass", "report": {}},
        "gpu": {"utilization": 0.4, "peak_memory_mb": 1500, "joules_per_request": None},
    } | fields


class Scripted:
    """Stands in for the commands: it gives prepared answers, and records what it was asked."""

    def __init__(self, **changes):
        baseline, winner = trial(0, "fp32", 2000), trial(1, "fp16", 5000, limited_by="client")
        run = {"study": "banking77", "run": 4, "conditions": CONDITIONS, "warnings": ["it drifted"]}
        run |= {"baseline": baseline, "front": [winner], "search_seconds": 99}
        run |= {"stopped_by": "minutes", "left_out": [{"variant": {"precision": "bf16"}}]}
        probe = {"offered_rps": 5000, "requests": 50_000, "errors": 0, "latency_ms": {"p99": 25}}
        self.asked, self.environment = {}, {}
        self.answers = {
            "build": {"description": "A model.", "config_pbtxt": "", "startup_s": 5},
            "run": run,
            "list": {"runs": [run | {"study": "other", "run": 3}, run]},
            "trials": {"conditions": CONDITIONS, "trials": [baseline, winner]},
            "report": {},
            "export": {"warnings": ["it drifted"]},
            "measure": probe | {"met_target": False},
            "bare": {"rps": 20_000, "batch_size": 512},
        } | changes

    def note(self, words):
        pass

    def autotune(self, stop_at, command, *arguments, **keywords):
        self.asked[command] = " ".join(map(str, arguments)) or keywords
        if isinstance(self.answers[command], Exception):
            raise self.answers[command]
        return self.answers[command]

    torch = autotune


def complete(folder, commands):
    """Take a model through its steps. Return its outcome, and the page after each step."""
    outcome, pages = Outcome(), []

    def publish():
        pages.append(markdown({"banking77": outcome, "resnet50": Outcome()}, "gpu", 9, False))

    job = Job("banking77", "gpu", folder, folder, folder, commands, outcome, publish)
    job.complete(next_slot(time.monotonic(), time.monotonic() + 540, 2))
    return outcome, pages


def test_the_table_has_each_figure_with_its_conditions(tmp_path):
    commands = Scripted()
    outcome, pages = complete(tmp_path, commands)
    assert not outcome.failures and len(pages) == len(commands.asked) == 7
    assert commands.asked["measure"].endswith("--run 4 --trial 1 --rate 5000 --seconds 10 --seed 7")
    assert (commands.asked["bare"]["precision"], commands.asked["bare"]["gpu"]) == ("fp16", "GPU-1")
    for words in (
        "One NVIDIA L4 (driver 580.1), with 8 cores of a CPU. Software: triton 2.51.0, torch",
        "| target | p99 of 20 ms | - |",
        "| winner | fp16, batch 32, delay 0 us, 2 instance(s) |",
        "| 5,000 requests/s, p99 12.3 ms (a lower bound, set by the load generator) |",
        "| winner's use of the GPU | 40% busy, 1,500 MB |",
        "| gain | 2.50x |",
        "| accuracy 0.9000 to 0.8980 (-0.0020) on 3,080 rows: pass |",
        "| replay | missed: p99 25.0 ms at 5,000 requests/s",
        "| winner's share of the bare rate | 25.0% |",
        "confirmed on 9,000 requests over 5 s",
        "Not available here: bf16. Not tried: tf32.",
        "Casanueva",
    ):
        assert words in pages[-1]
    assert pages[-1].count("Warning: it drifted") == 1


@pytest.mark.parametrize(("proven", "words"), [(True, "held: "), (False, "held, though not")])
def test_a_replay_that_held_says_whether_that_was_proven(tmp_path, proven, words):
    commands = Scripted()
    commands.answers["measure"] |= {"met_target": True, "proven": proven}
    assert f"| replay | {words}" in complete(tmp_path, commands)[1][-1]


def test_a_stopped_run_is_reported_from_the_store_and_claims_no_gain(tmp_path):
    stored = [
        trial(0, "fp32", 2000, "measured"),
        trial(1, "fp16", 5000, "measured"),
        trial(2, "bf16", 9000, "infeasible", reason="a | b\nc"),
    ]
    journal = {"conditions": CONDITIONS, "trials": stored}
    commands = Scripted(run=StepFailed("it was stopped"), trials=journal)
    outcome, pages = complete(tmp_path, commands)
    assert outcome.failures == {"run": "it was stopped"}
    assert list(commands.asked) == ["build", "run", "list", "trials", "report"]
    assert "--run 4" in commands.asked["report"]
    assert "| leading trial | fp16" in pages[-1] and "| gain | none" in pages[-1]
    assert "not confirmed; its limit was estimated at 5,500" in pages[-1]
    assert r"| none: a \| b c |" in pages[-1] and "**run failed:** it was stopped" in pages[-1]


def test_a_failed_export_is_named_and_the_later_steps_go_on(tmp_path):
    outcome, pages = complete(tmp_path, Scripted(export=StepFailed("wrong answers")))
    assert outcome.failures == {"export": "wrong answers"}
    assert "\n| export |" not in pages[-1] and "| bare rate | 20,000 rows/s" in pages[-1]


def test_there_is_no_gain_over_a_baseline_that_meets_the_target_at_no_rate(tmp_path):
    commands = Scripted()
    commands.answers["run"]["baseline"] = trial(0, "fp32", 0, "infeasible", reason="too slow")
    _, pages = complete(tmp_path, commands)
    assert "| baseline's throughput | none: too slow |" in pages[-1]
    assert "| gain | none can be given" in pages[-1]


def test_a_run_without_a_winner_is_a_failure(tmp_path):
    commands = Scripted()
    commands.answers["run"]["front"] = []
    outcome, _ = complete(tmp_path, commands)
    assert outcome.failures == {"run": "no config met the study"} and "export" not in commands.asked


@pytest.fixture(scope="module")
def torch():
    """Give torch on one thread, since several stall each other when tests run side by side."""
    module = pytest.importorskip("torch", reason="torch is not installed")
    threads = module.get_num_threads()
    module.set_num_threads(1)
    yield module
    module.set_num_threads(threads)


@pytest.fixture(scope="module", params=gpu_studies.MODELS)
def saved(request, torch, tmp_path_factory):
    """Build and save a small model. Give its Triton folder, its rows and its eager outputs."""
    from scripts.benchmarks import gpu_resnet, gpu_torch, gpu_transformer

    work = tmp_path_factory.mktemp("work")
    if request.param == "banking77":
        model, ids, labels = gpu_transformer.build(*read_banking77(write_queries(work)), "cpu")
        columns = {"input_ids": ids, "label": labels}
        assert (model(ids).argmax(1) == labels).all(), "it did not learn"
    else:
        model, images = gpu_resnet.build(5, 48, "cpu")
        columns = {"pixels": images}
        assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032
    name, inputs = next(iter(columns.items()))
    with torch.no_grad():
        eager = model(inputs).numpy()
    gpu_torch.save(model, columns, work, request.param, "cpu")
    return work / request.param, name, inputs.numpy(), eager


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16", 0.03), ("bf16", 0.15)])
def test_the_runner_agrees_with_eager_pytorch(saved, precision, error):
    folder, name, inputs, eager = saved
    config = {"input": [{"name": name}], "output": [{"name": "logits", "data_type": "TYPE_FP32"}]}
    infer = runner.load_pytorch(runner.Instance(folder / "1", precision, 0, None, config))
    for size in (1, 3, 2):
        [outputs] = infer({name: inputs[:size]})
        errors = np.linalg.norm(outputs - eager[:size], axis=1) / np.linalg.norm(outputs, axis=1)
        assert errors.max() < error
        assert precision == "fp32" or errors.min() > 1e-5, "it was not cast"


@pytest.mark.slow
def test_the_answer_to_another_row_would_fail_the_quality_check(saved):
    *_, eager = saved
    assert cosines(eager, np.roll(eager, 1, axis=0)).mean() < 0.5


@pytest.mark.slow
def test_a_saved_model_names_no_device_and_no_precision(saved, torch):
    folder, _, inputs, eager = saved
    module = torch.jit.load(folder / "1" / "model.pt")
    assert not re.search(r"Device|aten::to\(|Tensor = prim::Constant", str(module.inlined_graph))
    # Like a GPU, the meta device refuses to mix with a tensor that was made on the CPU.
    moved = torch.jit.load(folder / "1" / "model.pt", map_location="meta")
    assert moved(torch.tensor(inputs, device="meta")).shape == eager.shape


@pytest.mark.slow
def test_the_real_server_answers_with_a_baseline_that_batches(saved, cli):
    folder, *_ = saved
    study = gpu_studies.write_study(folder.parent, gpu_studies.study(folder.name, "cpu", 1))
    baseline = cli.json("check", study)["baseline"]
    assert (baseline["precision"], baseline["max_batch_size"]) == ("fp32", 32)
    assert baseline["dynamic_batching"]


@pytest.mark.slow
def test_the_bare_rate_counts_queued_work_and_not_the_warm_up(torch):
    from scripts.benchmarks.gpu_torch import rows_per_second

    now, queued, costs = [0.0], [], iter([5.0, 5.0])

    def launch():  # returns long before the device has done the work, as on a GPU
        now[0] += 0.001
        queued.append(next(costs, 0.009))

    def synchronize():
        now[0] += sum(queued)
        queued.clear()

    assert rows_per_second(launch, synchronize, 8, lambda: now[0]) == pytest.approx(800)
