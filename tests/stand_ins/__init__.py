"""Stand-ins for what cannot run without a GPU or a Docker daemon. Each refuses what the real one
is known to refuse. docs/servers.md says what has run against these alone."""

import shlex
import sys
from pathlib import Path


def executable(path, *command, **environment):
    """A program at that path, which runs the command with its own arguments after it."""
    exports = "".join(f"export {name}={shlex.quote(str(v))}\n" for name, v in environment.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{exports}exec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


def script(name):
    return sys.executable, "-P", Path(__file__).with_name(name)
