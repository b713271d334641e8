"""What a run logs, and where."""

import re
import sys
from pathlib import Path

import pytest

from autotune.cli.progress import console_progress
from autotune.errors import AutotuneError, BadInput
from autotune.log import log, server_output
from autotune.ops.home import Home
from autotune.ops.run_log import KEPT_LOGS, run_log
from autotune.serving.causes import causes_in
from autotune.serving.process import Guarded, ending, scratch_folder
from autotune.serving.watchdog import MOST_LOG_BYTES
from tests.models import known_model, write_study
from tests.servers import eventually


@pytest.mark.parametrize("terminal", ["", "1"])
@pytest.mark.parametrize("verbose", [False, True])
def test_decisions_are_shown_only_when_asked_and_as_text(capsys, monkeypatch, verbose, terminal):
    if terminal:
        monkeypatch.setenv("TTY_COMPATIBLE", "1")
        monkeypatch.setenv("TTY_INTERACTIVE", "1")
    with console_progress(verbose):
        log.info("a note on [bold]%s", "100%\x1b[2J")
        log.debug("a decision")
        server_output.debug("a server's line")
    log.info("after the run")
    shown = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().err)  # less the colours
    assert "a note on [bold]100%\\x1b[2J" in shown and ("a decision" in shown) == verbose
    assert "server's line" not in shown and "after the run" not in shown


def test_an_error_names_the_log_and_old_logs_go(tmp_path):
    home, folder = Home(tmp_path), tmp_path / "logs" / "s"
    with pytest.raises(BadInput) as early, run_log(home, "s"):
        raise BadInput("here", "nothing has happened yet", "-")
    assert early.value.log is None and not folder.exists()
    folder.mkdir(parents=True)
    for number in range(KEPT_LOGS + 5):
        (folder / f"2020{number:02}.log").touch()
    with pytest.raises(AutotuneError) as late, run_log(home, "s"):
        log.debug("a decision")
        raise AutotuneError("here", "it broke", "-")
    text = Path(late.value.log).read_text()
    assert "a decision" in text and "it broke" in text
    assert len(list(folder.iterdir())) == KEPT_LOGS and not (folder / "202005.log").exists()


def test_a_chatty_process_keeps_only_the_end_of_its_output():
    chatter = f"for n in range({5 * MOST_LOG_BYTES // 1000}): print(n, 'x' * 1000)"
    folder = scratch_folder()
    with Guarded([sys.executable, "-c", chatter], folder) as process:
        assert process.exit_code(120) == 0
        eventually(lambda: (folder / "output.log").stat().st_size <= MOST_LOG_BYTES)
        eventually(lambda: len(process.output()) > 50)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 2 * MOST_LOG_BYTES
        assert int(process.output()[1].split()[0]) > MOST_LOG_BYTES // 1000


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        (f"Stub process is not healthy; the server {ending(-9)}", ["killed", "dead"]),
        (f"the server {ending(-11)}", []),
        ("OSError: [Errno 28] No space left on device", ["disk_full"]),
        ("HTTP 403: no", ["unauthorized"]),
        ("Failed to get model 'x': unknown model", ["missing_model"]),
    ],
)
def test_causes(words, causes):
    assert causes_in(words) == causes


@pytest.mark.slow
def test_a_run_that_fails_points_to_the_servers_output(cli, tmp_path):
    code = known_model(tmp_path / "m", no_memory_at_instances=1) / "1" / "model.py"
    code.write_text("print('my own words', flush=True)\n" + code.read_text())
    write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 50})
    *_, last = cli("run", "s.yaml", code=1).stderr.splitlines()
    assert "my own words" in Path(last.removeprefix("log: ")).read_text()
