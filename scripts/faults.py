"""Kills runs, nightlies, exports and rollbacks at seeded random moments, fills a disk at each write
of an export, and checks what is left: `python scripts/faults.py [--part N] [--kills 300]`.

The kills come in six parts. In the even ones the repository is a mount of its own. Part 7 fills
the disks. All mounts are tmpfs, in a mount namespace that the script makes for itself.

Each command is autotune's real `main` on the embedded Triton. To save time it is forked from a
process that has made the imports, its probes are short, and its model only sleeps.
"""

import argparse
import contextlib
import ctypes
import itertools
import multiprocessing.forkserver
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, ROOT := str(Path(__file__).resolve().parents[1]))
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # threads do not survive a fork

import psutil
import sqlalchemy as sa

from autotune import cli
from autotune.cli.signals import ending_on_signals
from autotune.export.contents import edits_in
from autotune.export.folder import MANIFEST
from autotune.export.history import History
from autotune.export.holds import hold_on, lift
from autotune.model.files import files_under, hashes
from autotune.ops.home import Home
from autotune.records import digest
from tests import forked
from tests.models import known_data, known_model, write_study
from tests.servers import QUALITY
from tests.short_runs import short_runs

KILL_PARTS, DISK_PART = 6, 7
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
RUN, NIGHTLY = ("run", "s.yaml"), ("nightly", "s.yaml", "--export-to", "live")
CHECKED_EXPORT, EXPORT = ("export", "s", "live"), ("export", "s", "live", "--no-verify")
ROLLBACK = ("rollback", "live/m")
CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "shutil.rmtree"}
SHARED_MEMORY = Path("/dev/shm")
WEIGHTS_MB = 4
LATEST_KILL_S = 8  # past the longest step that starts over, or later steps would never be hit
CLEANUP_S, HANG_S = 20, 150
PR_SET_CHILD_SUBREAPER = 36
OURS: set[int] = set()  # the process that commands are forked from, and its resource tracker
FAULTS = (
    "trials lost",
    "processes or shared memory left",
    "repositories without one whole model",
    "false histories",
    "rollbacks without a hold",
    "tracebacks",
    "hangs",
    "commands that then failed",
    "errors that name no path",
)


@dataclass(frozen=True)
class AtWrite:
    """Something to do to a command, just before it makes a certain write."""

    number: int = -1
    action: Callable[[], object] | None = None
    under: str = ""  # only writes to paths with this in them are counted; if empty, SQL's are too


def _command(arguments: Sequence[str], folder: Path, at: AtWrite | None, ready: Any) -> None:
    """Be the autotune command, and log each write that `at` counts."""
    os.chdir(folder)
    log = os.open(folder.parent / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    for number in (1, 2):
        os.dup2(log, number)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # also in a background job
    os.environ["FAULTS_COMMAND"] = str(os.getpid())
    if at:
        _watch_writes(at)
    sys.argv = ["__main__.py", *arguments]
    with short_runs():
        try:
            with ending_on_signals():  # a command that is started anew takes longer to get so far
                ready.close()
                cli.main()
        finally:  # multiprocessing's own ending would turn a late signal into the exit code 1
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)


def _watch_writes(at: AtWrite) -> None:
    writes, is_done = itertools.count(), False

    def write(what: str) -> None:
        nonlocal is_done
        if at.under in what and not is_done:
            os.write(1, f"write: {what}\n".encode())
            if (is_done := next(writes) == at.number) and at.action:
                at.action()

    def audited(event: str, details: tuple[Any, ...]) -> None:
        is_opened = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if event in CHANGES or (is_opened and not isinstance(details[0], int)):
            write(f"{event} {details[0]}")

    def executed(_: object, __: object, statement: str, *___: object) -> None:
        if statement.startswith(("INSERT", "DELETE")) and not at.under:
            write(statement.partition("(")[0])

    sys.addaudithook(audited)
    sa.event.listen(sa.Engine, "before_cursor_execute", executed)


def _signal_the_command(number: int) -> None:
    os.write(1, b"signalled\n")
    os.kill(int(os.environ["FAULTS_COMMAND"]), number)  # a nightly study is in a child of it
    if number == signal.SIGKILL:
        time.sleep(HANG_S)


def _is_left(process: psutil.Process) -> bool:
    """Say whether a command's process still runs. An orphan that has ended is reaped."""
    with contextlib.suppress(psutil.NoSuchProcess, ChildProcessError):
        if process.status() == psutil.STATUS_ZOMBIE:
            os.waitpid(process.pid, os.WNOHANG)
            return False
        return process.pid not in OURS
    return False


def _fill(disks: Sequence[Path]) -> None:
    """Take each disk's last block and last inode."""
    for disk in disks:
        with contextlib.suppress(OSError), (disk / "ballast").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))
        with contextlib.suppress(OSError):
            for number in itertools.count():
                (disk / f"ballast{number}").touch()


def _empty(disks: Sequence[Path]) -> None:
    for file in (file for disk in disks for file in disk.glob("ballast*")):
        file.unlink()


@contextlib.contextmanager
def small_disk(folder: Path, megabytes: int) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    options = f"size={megabytes}m,nr_inodes=1000"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Project:
    """A study and a repository, the commands that are run on them, and the faults that follow."""

    def __init__(self, folder: Path, counts: Counter[str]) -> None:
        self.folder, self.live, self.counts = folder, folder / "live" / "m", counts
        self.home, self.log = Home(folder / ".autotune"), ""
        known_model(folder / "m", base_ms=10)
        (folder / "m" / "1" / "weights").write_bytes(os.urandom(WEIGHTS_MB * 2**20))
        known_model(self.live, negated_at_instances=1)  # it is wrong, so any night replaces it
        known_data(folder / "eval.npz", rows=30)
        space = {"max_batch_size": [2], "instance_count": [1], "queue_delay_us": [0]}
        keys = {"target": {"p50_ms": 80}, "budget": {"trials": 2}, "search_space": space}
        write_study(
            folder / "s.yaml", model="m", quality=QUALITY, objectives=["throughput"], **keys
        )
        self.original = self.models()
        self.probes: dict[tuple[int, int], list[Any]] = {}

    def fault(self, kind: str, count: int = 1) -> None:
        assert kind in FAULTS
        self.counts[kind] += count
        if count:
            print(f"FAULT, {kind}, after:\n{self.log[-3000:]}", flush=True)

    def models(self) -> list[str]:
        """Name each model that rollbacks could restore, oldest first, and last the live one."""
        kept = History(self.live.parent, self.folder / "nowhere").replaced("m")
        return [self._name(folder) for folder in (*(entry.path for entry in kept), self.live)]

    def _name(self, folder: Path) -> str:
        if not folder.is_dir() or edits_in(folder):
            return "broken"
        kind = "export" if (folder / MANIFEST).exists() else "other"
        return f"{kind} {digest(hashes(files_under(folder)))}"

    def call(
        self, arguments: Sequence[str], at: AtWrite | None = None, kill: tuple[float, int] = (0, 0)
    ) -> tuple[int | None, float]:
        """Run a command, and check what it leaves. `kill` is a delay and a signal to send after it.
        Return its exit code, and how long it took."""
        before, (ours, theirs) = self.models(), forked.CONTEXT.Pipe()
        process = forked.CONTEXT.Process(target=_command, args=(arguments, self.folder, at, theirs))
        with theirs:
            process.start()
        ours.poll(HANG_S)
        began = time.monotonic()
        if kill[1]:
            process.join(kill[0])
            if process.pid and process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, kill[1])
        process.join(HANG_S)
        seconds, hangs = time.monotonic() - began, process.is_alive()
        process.kill()
        process.join()
        left = self._left_behind()
        self.log = f"$ {' '.join(arguments)}\n{(self.folder.parent / 'log').read_text()}"
        self.fault("hangs", hangs)
        self.fault("processes or shared memory left", left)
        self.fault("tracebacks", "Traceback" in self.log)
        self._check_repository(arguments, before, process.exitcode)
        self._check_trials()
        return process.exitcode, seconds

    def must(self, arguments: Sequence[str]) -> float:
        """Run a command that has to end well, or with a regression. Return how long it took."""
        code, seconds = self.call(arguments)
        self.fault("commands that then failed", code not in (0, 4))
        return seconds

    def _left_behind(self) -> int:
        """Wait for a command's processes to end, and count those that do not. This process adopts
        the orphans, so all of them are its descendants."""
        deadline = time.monotonic() + CLEANUP_S
        while True:
            processes = psutil.Process().children(recursive=True)
            left = sum(map(_is_left, processes)) + len(list(SHARED_MEMORY.glob("autotune_*")))
            if not left or time.monotonic() > deadline:
                return left
            time.sleep(0.05)

    def _check_repository(self, arguments: Sequence[str], before: list[str], code: Any) -> None:
        now = self.models()
        is_whole = now[-1].startswith("export") or now[-1:] == self.original
        strays = [
            path for path in self.live.parent.iterdir() if path.is_dir() and path != self.live
        ]
        # On a mount of its own, a swap goes through a hidden folder. Only SIGKILL may leave it.
        is_excused = self.live.parent.is_mount() and code == -signal.SIGKILL
        self.fault(
            "repositories without one whole model",
            not is_whole or (bool(strays) and not is_excused),
        )
        if arguments[0] == "rollback":
            is_done = now == before[:-1]
            is_held = "--no-hold" in arguments or hold_on(self.live) or "not on hold" in self.log
            self.fault("rollbacks without a hold", is_done and not is_held)
        else:
            is_done = now[:-1] == before
        must_be_done = code == 0 and arguments[0] in ("export", "rollback")
        is_true = is_done if must_be_done else now == before or (is_done and code != 1)
        self.fault("false histories", not is_true)
        if strays and is_excused:
            self.counts["hidden folders that SIGKILL left on a mount, for status --repair"] += 1
            self.must(("status", "live", "--repair"))

    def _check_trials(self) -> None:
        with self.home.store() as store:
            now = {(r.run, t.trial): list(t.probes) for r in store.runs() for t in store.trials(r)}
        lost = {
            key for key, made in self.probes.items() if now.get(key, [None])[: len(made)] != made
        }
        latest = max((run for run, _ in now), default=0)
        for line in self.log.splitlines():
            if "best so far" in line and line.split()[1] == "trial":  # it was said to have ended
                lost |= {(latest, int(line.split()[2].strip(",")))} - now.keys()
        self.fault("trials lost", len(lost))
        self.counts["trials stored"] += len(now.keys() - self.probes.keys())
        self.probes = now

    def writes_of(self, arguments: Sequence[str], under: str) -> int:
        """Run a command undisturbed, and count its writes."""
        self.call(arguments, AtWrite(under=under))
        return self.log.count("\nwrite: ")

    def back_to_the_original(self) -> None:
        for _ in self.models()[1:]:
            self.must((*ROLLBACK, "--no-hold"))
        lift(self.live)
        self.fault("false histories", self.models() != self.original)


def kill_at_random(project: Project, kills: int, chance: random.Random) -> None:
    """Kill each kind of command its share of times: after a random time, or, since a clock seldom
    falls between two renames, just before a random one of its writes to the repository."""

    def kill(
        times: int,
        arguments: Sequence[str],
        within_s: float = 0,
        writes: int = 0,
        before: Callable[[], object] = lambda: None,
    ) -> None:
        while times > 0:
            before()
            number = chance.choice(SIGNALS)
            if writes:
                at = AtWrite(chance.randrange(writes), partial(_signal_the_command, number), "live")
                code, _ = project.call(arguments, at)
            else:
                code, _ = project.call(arguments, kill=(chance.uniform(0, within_s), number))
            if code in (-number, 128 + number):  # and not if it ended first
                times -= 1
                project.counts[f"kills of {arguments[0]}"] += 1
                project.counts[f"kills by {number.name}"] += 1
            elif code not in (0, 4):
                project.fault("commands that then failed")
                return

    def with_history() -> None:
        lift(project.live)
        if len(project.models()) < 2:
            project.must(EXPORT)

    fifth, sixteenth, tenth = kills // 5, kills // 16, kills // 10
    kill(fifth, RUN, LATEST_KILL_S)
    project.must(RUN)
    writes = project.writes_of(EXPORT, "live")
    kill(tenth, CHECKED_EXPORT, project.must(CHECKED_EXPORT))
    kill(tenth, EXPORT, project.must(EXPORT))
    kill(tenth, EXPORT, writes=writes)
    with_history()
    rollback_writes = project.writes_of(ROLLBACK, "live")
    with_history()
    kill(tenth, ROLLBACK, project.must(ROLLBACK), before=with_history)
    kill(kills - 2 * fifth - 4 * tenth, ROLLBACK, writes=rollback_writes, before=with_history)
    kill(fifth - sixteenth, NIGHTLY, LATEST_KILL_S, before=project.back_to_the_original)
    kill(sixteenth, NIGHTLY, writes=writes, before=project.back_to_the_original)
    project.must(NIGHTLY)
    project.back_to_the_original()


def fill_at_each_write(project: Project, disks: Sequence[Path]) -> None:
    """Fill the disks before each write of an export in turn: of one that would succeed, and of one
    that a server refuses, so that it is undone. Then roll back, while they are still full."""
    project.must(EXPORT)
    with socket.socket() as deaf:  # a port of ours, at which nothing listens
        deaf.bind(("127.0.0.1", 0))
        refused = (*EXPORT, "--reload", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for arguments in (EXPORT, refused):
            for number in range(project.writes_of(arguments, "")):
                code, _ = project.call(arguments, AtWrite(number, partial(_fill, disks)))
                project.counts["disks filled"] += 1
                project.counts["exports that failed on a full disk"] += code != 0
                error = project.log.partition("error: ")[2]
                is_named = (
                    str(project.folder) in error or ".autotune" in error or "--reload" in error
                )
                project.fault("errors that name no path", code != 0 and not is_named)
                _fill(disks)
                project.must(ROLLBACK)
                project.counts["rollbacks on a full disk"] += 1
                _empty(disks)
                for undone in project.folder.glob("**/*.undone"):
                    shutil.rmtree(undone)
                if len(project.models()) < 2:
                    project.must(EXPORT)
    project.back_to_the_original()


def run_part(part: int, kills: int, seed: int, top: Path) -> Counter[str]:
    counts = Counter[str]()
    if part != DISK_PART:
        folder = top / "project"
        with contextlib.nullcontext() if part % 2 else small_disk(folder / "live", 400):
            share = len(range(part - 1, kills, KILL_PARTS))
            kill_at_random(Project(folder, counts), share, random.Random(f"{seed} {part}"))
        return counts
    for name, is_a_mount in (("beside", False), ("mount", True)):
        disks = [top / name, top / name / "live"] if is_a_mount else [top / name]
        with contextlib.ExitStack() as mounts:
            for disk in disks:
                mounts.enter_context(small_disk(disk, 10 * WEIGHTS_MB))
            project = Project(disks[0], counts)
            project.must((*RUN, "--set", "budget.trials=1"))
            fill_at_each_write(project, disks)
    return counts


def summary(counts: Counter[str]) -> str:
    done = (f"{count} {what}" for what, count in sorted(counts.items()) if what not in FAULTS)
    return f"{', '.join(done)}\n  " + ", ".join(f"{counts[what]} {what}" for what in FAULTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="in all six parts together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", type=int, choices=range(1, DISK_PART + 1), action="append")
    options = parser.parse_args()
    if not os.environ.get("FAULTS_NAMESPACE"):
        command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {"FAULTS_NAMESPACE": "1"})
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    workflows = (f"autotune.workflows.{name}" for name in (*forked.COMMANDS, "status"))
    preloaded = ["scripts.faults", "autotune.cli.commands", "autotune.cli.late", *workflows]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")]))
    forked.CONTEXT.set_forkserver_preload([*preloaded, *forked.LIBRARIES])
    for name in ("AUTOTUNE_HOME", "AUTOTUNE_STORE", "AUTOTUNE_WEBHOOK"):
        os.environ.pop(name, None)
    total, parts = Counter[str](), options.part or range(1, DISK_PART + 1)
    # With shared memory of its own, all that is found there was left by one of its commands.
    with tempfile.TemporaryDirectory() as top, small_disk(SHARED_MEMORY, 2000):
        os.environ["AUTOTUNE_LOCKS"] = f"{top}/locks"  # no figure is kept, so the CPU may be shared
        multiprocessing.forkserver.ensure_running()
        OURS.update(process.pid for process in psutil.Process().children())
        for part in parts:
            began = time.monotonic()
            counts = run_part(part, options.kills, options.seed, Path(top).resolve() / str(part))
            print(f"part {part}, {time.monotonic() - began:.0f} s: {summary(counts)}", flush=True)
            total.update(counts)
    if len(parts) > 1:
        print(f"in all: {summary(total)}")
    return int(any(total[what] for what in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
