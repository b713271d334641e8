"""Each scheduler's example passes that scheduler's own linter, and uses flags that exist."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.postgres import tool

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
LINTERS = {
    "autotune.cron": ("crontab", "-n"),
    "autotune.service": ("systemd-analyze", "verify"),
    "autotune.timer": ("systemd-analyze", "verify"),
    "github-actions.yml": ("actionlint",),
    "cronjob.yaml": ("kubernetes-validate", "--strict"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LINTERS)
def test_it_passes_its_linter_and_a_broken_one_does_not(name, tmp_path):
    def complains(text):
        (tmp_path / "autotune.service").write_text((EXAMPLES / "autotune.service").read_text())
        (tmp_path / name).write_text(text)
        program, *flags = LINTERS[name]
        command = [tool(program, Path(sys.executable).parent), *flags, tmp_path / name]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode or f"{name}:" in done.stderr

    text = (EXAMPLES / name).read_text()
    assert not complains(text)
    assert complains(re.sub(r"0 2 \*|schedule|KillMode|OnCalendar", "wrong", text, count=1))


def test_their_flags_exist(cli):
    commands = re.findall(
        r"autotune nightly.*", "".join(p.read_text() for p in EXAMPLES.glob("*.*"))
    )
    flags = set(re.findall(r"--[a-z-]+", " ".join(commands)))
    assert len(commands) >= 4 and flags <= set(cli("nightly", "--help").stdout.split())
