"""The real tritonserver from a wheel, started anew for each deployment.

A start costs less than an unload, leaves nothing of an earlier config in the memory figure, and
recovers from any crash or hang in the same way. Only the number of instances changes in place.
"""

import re
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.hardware.host import memory_mb
from autotune.load.kserve import GRPC, HTTP
from autotune.load.transport import Wire
from autotune.model import pbtxt
from autotune.model.files import files_under
from autotune.serving import wheel
from autotune.serving.process import Guarded, ending
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import Control

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 60
PORT_TRIES = 5
LEAST_LOAD_TIMEOUT_S = 20
REMOVAL_S = 1.2  # what Triton takes to remove a Python instance


class EmbeddedDeployment:
    def __init__(
        self, process: Guarded, control: Control, repository: Path, patience_s: float
    ) -> None:
        self.address = control.inference
        self.batch_totals = control.batch_totals
        self.load_s = 0.0
        self._process, self._control = process, control
        self._repository, self._patience_s = repository, patience_s
        self._instances = 0

    def load(self, config_pbtxt: str, request: bytes) -> None:
        path = self._repository / self._control.name / "config.pbtxt"
        path.write_text(config_pbtxt, encoding="utf-8")
        began = time.monotonic()
        try:
            self._control.load(config_pbtxt, request, self._patience_s)
        except ConfigFailed as error:
            logged = self.last_words() if error.failure != "load" else ""
            words = "; ".join(filter(None, (str(error).strip(), logged)))
            raise type(error)(error.failure, words.replace(f"{self._repository}/", "")) from None
        self.load_s = max(self.load_s, time.monotonic() - began)
        self._instances = pbtxt.instance_count(pbtxt.parse(config_pbtxt))

    def resize(self, config_pbtxt: str, request: bytes) -> bool:
        removed = self._instances - pbtxt.instance_count(pbtxt.parse(config_pbtxt))
        if removed * REMOVAL_S > self.load_s:
            return False
        self.load(config_pbtxt, request)
        return True

    def memory_mb(self) -> float | None:
        return memory_mb(self._process.processes())

    def last_words(self) -> str:
        lines = self._process.output()
        # Without a GPU, every start logs errors about CUDA.
        lines = [line.strip() for line in lines if not re.match(r"[IW]\d{4} ", line)]
        faults = [line for line in lines if line and not re.search(r"(?i)cuda|nvml|dcgm", line)]
        words = [re.sub(r"^E\d{4} .*?\] ", "", line)[:300] for line in faults[-3:]]
        code = self._process.exit_code(0.1)
        return "; ".join(words + ([] if code is None else [f"the server {ending(code)}"]))


class EmbeddedServer:
    def __init__(self, load_timeout_s: float, wire: Wire = HTTP) -> None:
        self._root, self._wire = wheel.find_server(), wire
        self._load_timeout_s = load_timeout_s
        self._slowest_load_s = 0.0

    @property
    def software(self) -> dict[str, str]:
        wheel_version = version("nvidia-pytriton")
        known = {"0.7.0": "2.51.0"}
        triton = known.get(wheel_version, f"of nvidia-pytriton {wheel_version}")
        return {"server": "embedded", "triton": triton, "nvidia-pytriton": wheel_version}

    @contextmanager
    def deploy(
        self, name: str, folder: Path, config_pbtxt: str, request: bytes
    ) -> Iterator[EmbeddedDeployment]:
        with self._started(name) as (process, control, repository):
            files = files_under(folder)
            for path, file in files.items():
                (repository / name / path).parent.mkdir(parents=True, exist_ok=True)
                if path != "config.pbtxt":
                    (repository / name / path).symlink_to(file.absolute())
            # The stub would write bytecode here, and Triton would take that for a changed model.
            for place in {(repository / name / path).parent for path in files}:
                (place / "__pycache__").touch()
            deployment = EmbeddedDeployment(process, control, repository, self._patience_s())
            deployment.load(config_pbtxt, request)
            self._slowest_load_s = max(self._slowest_load_s, deployment.load_s)
            yield deployment

    def _patience_s(self) -> float:
        """Once some config has loaded, one that takes twenty times as long has hung."""
        if not self._slowest_load_s:
            return self._load_timeout_s
        return min(
            self._load_timeout_s, round(max(LEAST_LOAD_TIMEOUT_S, 20 * self._slowest_load_s))
        )

    @contextmanager
    def _started(self, name: str) -> Iterator[tuple[Guarded, Control, Path]]:
        # The stub cannot open a path that is not ASCII.
        parent = tempfile.gettempdir() if tempfile.gettempdir().isascii() else "/tmp"
        for _ in range(PORT_TRIES):
            scratch = Path(tempfile.mkdtemp(prefix="autotune-", dir=parent))
            (scratch / "models").mkdir()
            wheel.link_backends(self._root, scratch / "backends")
            identity, port = f"autotune_{uuid.uuid4().hex}", free_port()
            requests_port = free_port() if self._wire is GRPC else port
            command = [
                str(self._root / "bin" / "tritonserver"),
                f"--id={identity}",
                f"--model-repository={scratch / 'models'}",
                f"--backend-directory={scratch / 'backends'}",
                f"--backend-config=python,shm-region-prefix-name={identity}",
                "--model-control-mode=explicit",
                "--disable-auto-complete-config",
                f"--http-address={LOOPBACK}",
                f"--http-port={port}",
                f"--allow-grpc={self._wire is GRPC}".lower(),
                f"--grpc-address={LOOPBACK}",
                f"--grpc-port={requests_port}",
                "--allow-metrics=false",
                "--log-info=false",
            ]
            with ExitStack() as stack:
                environment = wheel.server_environment()
                process = stack.enter_context(Guarded(command, scratch, environment, identity))
                control = Control((LOOPBACK, port), name, self._wire, (LOOPBACK, requests_port))
                if _came_up(process, control, identity):
                    yield process, control, scratch / "models"
                    return
                words = " ".join(process.output()[-3:])
                if "already in use" not in " ".join(process.output()):
                    break
        cause = f"the embedded Triton did not start: {words}"
        raise AutotuneError(wheel.PLACE, cause, "reinstall nvidia-pytriton, and check free memory")


def _came_up(process: Guarded, control: Control, identity: str) -> bool:
    """Another process may take the port first, so the answer must carry our id."""
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.exit_code(0.02) is None and time.monotonic() < deadline:
        if control.server_id() == identity:
            return True
    return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
