"""The real embedded Triton, laid out or running as a user's own would be; and labs on it."""

import atexit
import logging
import random
import shutil
import socket
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from autotune.kinds import prepare
from autotune.kinds.baseline import open_bench
from autotune.log import log
from autotune.measure.trial import TrialRunner
from autotune.ops.home import Home
from autotune.serving import wheel
from autotune.serving.launched import free_ports
from autotune.serving.process import Guarded, scratch_folder, server_environment
from autotune.serving.triton import Endpoint
from autotune.study.reader import read_study
from autotune.tuning.progress import Progress
from autotune.workflows.tune import tune
from tests.forked import brief_probes, is_the_forker
from tests.models import known_data, write_study
from tests.stand_ins import executable, script

QUALITY = {"data": "eval.npz", "labels": "label"}
CACHE = Path(tempfile.mkdtemp(prefix="cache-"))  # most tests have the same model files
atexit.register(shutil.rmtree, CACHE, ignore_errors=True)
NEEDED = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")


def study_in(folder, model="m", **keys):
    if not (folder / "eval.npz").exists():
        known_data(folder / "eval.npz")
    keys = {"target": {"p99_ms": 1000}, "budget": {"minutes": 0.5}} | keys
    return read_study(write_study(folder / "s.yaml", model=model, **keys))


def job_for(folder, model="m", **keys):
    return prepare(study_in(folder, model, **keys))


def bench_for(folder, model="m", **keys):
    job = job_for(folder, model, **keys)
    bench = open_bench(job, CACHE)
    bench.study = job.study
    return bench, job.space.baseline


def measure_on(bench, trial, check_batching):
    """Measure a trial on a bench that `bench_for` made."""
    return TrialRunner(bench, bench.study).measure(trial, check_batching)


def tuned(folder, model="m", **keys):
    """In this process, where a stand-in for NVML can be seen."""
    with brief_probes():
        return tune(study_in(folder, model, **keys), Home(folder / ".autotune"), Progress())


def trials_of(folder, run):
    with Home(folder / ".autotune").store() as store:
        return store.trials(run)


def install_triton(folder, tensorrt=None, capability=90, **python_backends):
    """Returns its tritonserver. With `tensorrt`, a version, it has that backend's folder and the
    stand-in for trtexec. Other backends are given by the Python file that they are."""
    root, own = wheel.find_server(), wheel.environment()
    wheel.link_backends(root, folder / "backends")
    library = folder / "backends" / "python" / "libtriton_python.so"
    library.unlink()  # Triton refuses a link to it for a backend that is written in Python
    shutil.copy(root / "backends" / "python" / library.name, library)
    for name, file in python_backends.items():
        (folder / "backends" / name).mkdir()
        shutil.copy(Path(__file__).parent / file, folder / "backends" / name / "model.py")
    if tensorrt:
        (folder / "backends" / "tensorrt").mkdir()
        stand_in = script("trtexec.py")
        executable(folder / "bin" / "trtexec", *stand_in, TENSORRT=tensorrt, CAPABILITY=capability)
    needed = {name: own[name] for name in NEEDED if name in own}
    return executable(folder / "bin" / "tritonserver", root / "bin" / "tritonserver", **needed)


@dataclass
class Running:
    ports: dict
    process: Guarded

    @property
    def url(self):
        return f"http://127.0.0.1:{self.ports['http']}"

    @property
    def http(self):
        return Endpoint(("127.0.0.1", self.ports["http"]))

    @property
    def metrics(self):
        return Endpoint(("127.0.0.1", self.ports["metrics"]))

    def loaded(self):
        return [model["name"] for model in self.http.json("/v2/models/stats")["model_stats"]]


@contextmanager
def running_triton(repository, *flags, gpu=None):
    scratch, name = scratch_folder(), f"autotune_{uuid.uuid4().hex}"
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    repository.mkdir(exist_ok=True)
    command = [
        str(install_triton(scratch)),
        f"--model-repository={repository}",
        f"--backend-directory={scratch / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={name}",
        *(f"--{kind}-address=127.0.0.1" for kind in ports),
        *(f"--{kind}-port={port}" for kind, port in ports.items()),
        *map(str, flags),
    ]
    with Guarded(
        command, scratch, wheel.environment(scratch) | server_environment(gpu), name
    ) as process:
        running = Running(ports, process)
        eventually(lambda: process.exit_code() is not None or running.http.metadata())
        assert process.exit_code() is None, process.output()
        yield running


def first_of_free_ports(count):
    """In a row, and below those that the kernel gives to clients: after a load test thousands of
    them stay taken for a minute."""
    clients = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    while True:
        first = random.randrange(clients // 2, clients - count)
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def eventually(condition):
    deadline = time.monotonic() + 600
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@contextmanager
def on_log(action):
    """Calls `action` whenever autotune logs a line meanwhile."""
    handler = logging.Handler()
    handler.emit = lambda record: action()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def children():
    """This process's descendants, each after its parent."""
    return [each for each in psutil.Process().children(recursive=True) if not is_the_forker(each)]


def orphaned_memory():
    """Regions are named after their server, and other servers may be running."""
    regions = list(Path("/dev/shm").glob("autotune_*"))
    running = " ".join(" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    return {path for path in regions if path.name[:41] not in running and path.exists()}


@contextmanager
def nothing_left():
    before = orphaned_memory()
    yield
    assert children() == []
    assert orphaned_memory() <= before
