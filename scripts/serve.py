"""Serve a model repository with the embedded Triton, to try an export where no other is installed.

    python scripts/serve.py --model-repository REPOSITORY [any other flags of tritonserver]

It listens on 127.0.0.1, at Triton's usual ports, and has only the Python backend.
"""

import shutil
import signal
import subprocess
import sys

from autotune.errors import AutotuneError
from autotune.serving import wheel
from autotune.serving.process import NO_TELEMETRY, scratch_folder

LOOPBACK = [f"--{kind}-address=127.0.0.1" for kind in ("http", "grpc", "metrics")]


def serve(flags: list[str]) -> int:
    """Run the server until it ends, and return its exit code."""
    root, scratch = wheel.find_server(), scratch_folder()
    try:
        wheel.link_backends(root, scratch / "backends")
        folders = f"--backend-directory={scratch}/backends", f"--cache-directory={root}/caches"
        command = [str(root / "bin" / "tritonserver"), *folders, *LOOPBACK, *flags]
        environment = wheel.environment(scratch) | NO_TELEMETRY
        # In a session of its own it gets Ctrl-C once, from here. A second would end it uncleanly.
        with subprocess.Popen(command, env=environment, start_new_session=True) as server:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: server.terminate())
        return server.returncode
    finally:
        shutil.rmtree(scratch)


if __name__ == "__main__":
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(__doc__)
        sys.exit(0 if sys.argv[1:] else 2)
    try:
        sys.exit(serve(sys.argv[1:]))
    except AutotuneError as error:
        print(f"error: {error.cause}\nfix: {error.fix}", file=sys.stderr)
        sys.exit(error.exit_code)
