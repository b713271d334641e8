"""Kills `autotune nightly --export-to` and `autotune export` at seeded random moments, and checks
what each kill leaves: `python scripts/faults.py [--kills 50] [--seed 0]`."""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import psutil

from autotune.export.folder import MANIFEST
from autotune.model.files import files_under, hashes
from autotune.store.store import Store
from tests.models import known_data, known_model, write_study
from tests.servers import QUALITY, orphaned_memory

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
NIGHTLY = ("nightly", "s.yaml", "--export-to", "live")
BALLAST_MB = 60  # so that writing an export takes long enough to be hit
CLEANUP_S = 20
LATEST_KILL_S = 40  # past the longest step that starts over, or later steps would never be hit


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder, self.live = folder, folder / "live" / "m"
        known_model(folder / "m", base_ms=15)
        (folder / "m" / "1" / "weights").write_bytes(os.urandom(BALLAST_MB * 2**20))
        known_model(self.live, base_ms=40)
        known_data(folder / "eval.npz", rows=30)
        space = {"max_batch_size": [2, 4], "config": {"parameters.row_ms": [0, 1, 2]}}
        keys = {"target": {"p50_ms": 80}, "objectives": ["throughput"], "budget": {"trials": 4}}
        write_study(folder / "s.yaml", model="m", quality=QUALITY, search_space=space, **keys)
        self.original, self.regions = hashes(files_under(self.live)), orphaned_memory()
        self.probes: dict[tuple[int, int], list] = {}
        self.counts = Counter[str]()

    def start(self, *arguments: str) -> subprocess.Popen:
        with (self.folder / "log").open("w") as log:
            command = [sys.executable, "-m", "autotune", *arguments]
            marked = os.environ | {"FAULTS": str(self.folder)}
            return subprocess.Popen(command, cwd=self.folder, env=marked, stdout=log, stderr=log)

    def check(self) -> None:
        deadline = time.monotonic() + CLEANUP_S
        while (left := self._left()) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.counts["processes or shared memory left"] += left
        self.counts["half-written repositories"] += not self._whole()
        with Store(str(self.folder / ".autotune" / "autotune.db"), create=False) as store:
            now = {(r.run, t.trial): list(t.probes) for r in store.runs() for t in store.trials(r)}
        lost = {
            key for key, made in self.probes.items() if now.get(key, [None])[: len(made)] != made
        }
        latest = max((run for run, _ in now), default=0)
        for line in (self.folder / "log").read_text().splitlines():
            if "best so far" in line and line.split()[1] == "trial":  # it was said to have ended
                lost |= {(latest, int(line.split()[2].strip(",")))} - now.keys()
        self.counts["trials lost"] += len(lost)
        self.probes = now

    def _left(self) -> int:
        count = len(orphaned_memory() - self.regions)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                count += process.environ().get("FAULTS") == str(self.folder)
        return count

    def _whole(self) -> bool:
        if [path for path in self.live.parent.iterdir() if path.is_dir()] != [self.live]:
            return False
        found = hashes(files_under(self.live))
        if found.pop(MANIFEST, None) is None:
            return found == self.original
        return bool(found == json.loads((self.live / MANIFEST).read_text())["files"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        bench, kills = Bench(Path(folder)), Counter[str]()
        in_exports = options.kills * 2 // 5

        def kill(arguments: tuple[str, ...], after_s: float, from_staging: bool = False) -> None:
            process, staging = bench.start(*arguments), bench.folder / ".live.autotune"
            stale = set(staging.glob("m/*"))
            while from_staging and process.poll() is None and set(staging.glob("m/*")) <= stale:
                time.sleep(0.002)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(after_s)
            if process.poll() is None:
                process.send_signal(number := chance.choice(SIGNALS))
                kills[f"{arguments[0]} by {number.name}"] += 1
            process.wait()
            bench.check()

        while kills.total() < options.kills - in_exports:
            kill(NIGHTLY, chance.uniform(0.5, LATEST_KILL_S))
        ended = bench.start(*NIGHTLY).wait() in (0, 4)
        bench.check()
        while kills.total() < options.kills:
            unchecked = chance.random() < 0.7  # then writing and swapping are most of its time
            flags = ["--no-verify"] * unchecked
            kill(
                ("export", "s", "live", *flags), chance.uniform(0, 0.3 if unchecked else 1.5), True
            )
        rolled_back = 0
        while bench.start("rollback", "live/m").wait() == 0:
            rolled_back += 1
            bench.check()
        restored = hashes(files_under(bench.live)) == bench.original
    print(f"{kills.total()} kills: " + ", ".join(f"{n} of {k}" for k, n in sorted(kills.items())))
    print(f"{len(bench.probes)} trials in {len({run for run, _ in bench.probes})} run(s)")
    print(", ".join(f"{count} {what}" for what, count in bench.counts.items()))
    print(f"the same command then ended: {ended}")
    print(f"{rolled_back} rollbacks reached the first model: {restored}")
    return int(bench.counts.total() > 0 or not ended or not restored)


if __name__ == "__main__":
    sys.exit(main())
