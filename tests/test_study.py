import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import BadInput
from autotune.study.presets import presets
from autotune.study.reader import read_study

HEAD = "model: m.onnx\ntarget:\n  p99_ms: 50\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        path = tmp_path / "intents.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_study(path, overrides).study

    return read


def test_only_model_and_target_are_required(read):
    study = read(HEAD)
    assert (study.name, study.target.bounds_ms, study.target.headroom) == (
        "intents",
        {0.99: 50},
        0.08,
    )
    assert study.objectives == ("throughput", "quality", "memory")
    assert (study.budget.minutes, study.budget.trials, study.timeout_ms) == (10, 40, 5000)


def test_every_section(read, tmp_path):
    study = read(
        HEAD
        + """\
workload: {inputs: requests.npz, arrivals: {burstiness: 2}, expected_rps: 300, timeout_ms: 900}
quality: {data: eval.npz, labels: label, metric: accuracy, report: [f1], max_drop: 0.01}
calibration: {data: train.npz}
search_space:
  backend: [onnxruntime, openvino]
  precision: [fp32, int8]
  max_batch_size: [8, 1, 2]
  queue_delay_us: {min: 0, max: 20000}
  instance_count: {min: 1, max: 3}
objectives: [throughput, quality]
pick: quality
constraints: {gpu_memory_mb: 8000}
server: {launch: auto, protocol: http}
budget: {minutes: 1, trials: 4}
seed: 7
"""
    )
    space = study.search_space
    assert study.workload.inputs == tmp_path / "requests.npz"
    assert (space.max_batch_size, space.instance_count) == ((1, 2, 8), (1, 2, 3))
    assert (space.queue_delay_us[0], space.queue_delay_us[-1]) == (0, 20000)
    assert (study.workload.arrivals.burstiness, study.pick, study.seed) == (2, "quality", 7)
    assert study.quality.max_drop.allowed(0.5) == 0.01


def test_values_mean_what_they_say(read):
    study = read(
        "name: 010\nmodel: m.onnx\ntarget: {p99_ms: 0.05s, p50_ms: 1e1, headroom: 5%}\nworkload:\n"
        "quality: {data: e.npz, max_drop: 0.5%, report: f1}\nobjectives: memory\n"
        "search_space: {precision: FP16, queue_delay_us: [2ms, 1_000], instance_count: 010}"
    )
    assert (study.name, study.target.bounds_ms) == ("010", {0.5: 10, 0.99: 50})
    assert study.quality.max_drop.allowed(0.8) == pytest.approx(0.004)
    space = study.search_space
    assert (space.precision, space.queue_delay_us, space.instance_count) == (
        ("fp16",),
        (1000, 2000),
        (10,),
    )
    assert (study.pick, study.target.headroom, study.quality.report) == ("memory", 0.05, ("f1",))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(read, encoding):
    assert read(HEAD.replace("\n", "\r\n").encode(encoding)) == read(HEAD)


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        (HEAD + "  p99ms: 4", ":4: target.p99ms", "did you mean 'p99_ms'"),
        ("model: m\ntraget: {p99_ms: 5}", ":2: traget", "did you mean 'target'"),
        (HEAD + "  p99_ms: 4", ":4", "already set"),
        ("model: m", "target", "required"),
        ("model: m\ntarget: 50", ":2: target", "not a mapping"),
        ("model: m\ntarget: {headroom: 0.1}", ":2: target", "p99_ms: 50"),
        ("model: m\ntarget: {p99_ms: -1}", ":2: target.p99_ms", "greater than 0"),
        ("model: m\ntarget: {p99_ms: fast}", ":2: target.p99_ms", "not a number"),
        ("model: m\ntarget: {p99_ms: .nan}", ":2: target.p99_ms", "not a number"),
        ("model: m\ntarget: {p99_ms: [5", ":2", "not valid YAML"),
        (HEAD + "search_space:\n  precision: [int9]", ":5: search_space.precision", "'int8'"),
        (HEAD + "search_space: {max_batch_size: [1.5]}", "max_batch_size", "whole numbers"),
        (HEAD + "search_space: {instance_count: []}", "instance_count", "empty"),
        (HEAD + "search_space: {queue_delay_us: {min: 5, max: 1}}", "queue_delay_us", "swap"),
        (HEAD + "search_space: cpus", ":4: search_space", "did you mean 'cpu'"),
        (HEAD + "objectives: [throughput]\npick: memory", ":5: pick", "not among"),
        (HEAD + "quality: {labels: y}", ":4: quality.data", "required"),
        (HEAD + "name: !!python/object/apply:os.getpid []", ":4", ""),
        (HEAD + "name: &a [*a]", ":4", "nests too deeply"),
        ("", "intents.yaml", "mapping"),
        (b"\x08\x00\xff\xfe", "intents.yaml", "not YAML text"),
    ],
)
def test_a_fault_has_its_place(read, text, place, words):
    with pytest.raises(BadInput) as error:
        read(text)
    assert place in error.value.place
    assert words in str(error.value)


def test_overrides(read):
    study = read(
        HEAD + "search_space: cpu", "target.p99_ms=9", "search_space.precision=[int8]", "seed=3"
    )
    assert (study.target.p99_ms, study.search_space.precision, study.seed) == (9, ("int8",), 3)
    assert study.search_space.backend == ("onnxruntime", "openvino", "pytorch")
    with pytest.raises(BadInput, match=r"--set budget\.minuts=1: budget\.minuts"):
        read(HEAD, "budget.minuts=1")
    with pytest.raises(BadInput, match="KEY=VALUE"):
        read(HEAD, "seed")


def test_a_fault_in_a_search_space_file_names_that_file(read, tmp_path):
    (tmp_path / "space.yaml").write_text("instance_count: 1\nmax_batch: 4\n")
    with pytest.raises(BadInput, match=r"space\.yaml:2"):
        read(HEAD + "search_space: space.yaml")


@pytest.mark.parametrize("name", presets())
def test_presets(read, name):
    assert read(f"{HEAD}search_space: {name}").search_space.max_batch_size


KEYS = ["name", "model", "target", "target.p99_ms", "workload.arrivals", "quality.max_drop"]
KEYS += ["quality.data", "search_space", "search_space.precision", "search_space.queue_delay_us"]
KEYS += ["objectives", "pick", "budget.trials", "seed", "server.launch", "quality.report"]


@given(st.sampled_from(KEYS), st.text("[]{}:,-~%.&*!'\" \n01e9amsx\0", max_size=12))
def test_any_value_is_read_or_refused(tmp_path_factory, key, value):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(HEAD + "quality: {data: e.npz}")
    try:
        assert read_study(path, [f"{key}={value}"]).study.target.bounds_ms
    except BadInput as error:
        assert error.place and error.cause and error.fix
