"""A real PostgreSQL of the tests' own, on a Unix socket. scripts/install-tools.sh installs it."""

import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

TOOLS = Path(os.environ.get("VENV") or Path(__file__).parents[1] / ".venv") / "tools" / "bin"


def tool(name, *places):
    path = os.pathsep.join(map(str, (TOOLS, os.environ["PATH"], "/usr/sbin", *places)))
    found = shutil.which(name, path=path)
    if found is None:
        import pytest

        pytest.skip(f"{name} is not installed: run scripts/install-tools.sh")
    return found


class Postgres:
    def __init__(self, folder):
        self.folder, self._process = folder, None
        self._bin = (
            Path(tool("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve().parent
        )
        # It refuses to run as root.
        self._user = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}
        if self._user:
            shutil.chown(folder, "nobody")
        self._run("initdb", "-D", folder / "data", "-Atrust", "-Utuner", "-EUTF8", "--no-sync")

    def _run(self, program, *arguments, check=True):
        command = [self._bin / program, *arguments]
        return subprocess.run(command, capture_output=True, check=check, **self._user)

    def start(self):
        command = [
            self._bin / "postgres",
            "-D",
            self.folder / "data",
            "-h",
            "",
            "-k",
            self.folder,
            "-F",
        ]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._user)
        while self._run("pg_isready", "-h", self.folder, check=False).returncode:
            assert self._process.poll() is None
            time.sleep(0.05)

    def stop(self):
        self._run("pg_ctl", "-D", self.folder / "data", "-m", "immediate", "stop", check=False)
        self._process.wait()

    def new_database(self):
        name = f"d{uuid.uuid4().hex}"
        self._run("createdb", "-h", self.folder, "-Utuner", name)
        return f"postgresql://tuner@/{name}?host={self.folder}"


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory(prefix="pg-", dir="/tmp") as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
