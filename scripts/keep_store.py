"""Keeps what this release stores, for every later one to open: `python scripts/keep_store.py NAME`.

It makes real runs and exports, and packs their folder as tests/fixtures/NAME.tar.xz, with what
the commands that read them printed.
"""

import json
import os
import platform
import re
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.conftest import Cli
from tests.models import known_data, known_model, write_full_study
from tests.python_models import ensemble
from tests.servers import QUALITY
from tests.stand_ins import executable, script

READERS = [
    ["list"],
    ["compare", "plain"],
    *([command, "plain", "--run", "1"] for command in ("front", "trials")),
    *([command, name] for command in ("front", "trials") for name in ("plain", "pipe", "llm")),
    ["trials", "unmet"],
]


def make_runs(cli: Cli) -> None:
    folder, budget = cli.folder, {"trials": 3, "minutes": 0.5}
    known_model(folder / "models" / "m", base_ms=10, raise_at=4)
    known_model(folder / "live" / "m", base_ms=70)
    ensemble(folder / "models" / "pipe", "m", size=2)
    known_data(folder / "eval.npz", rows=30)
    keys = {"quality": QUALITY, "budget": budget}
    space, target = {"max_batch_size": [2, 4]}, {"p90_ms": 150}
    write_full_study(
        folder / "plain.yaml", model="models/m", target=target, search_space=space, **keys
    )
    write_full_study(folder / "unmet.yaml", model="models/m", target={"p90_ms": 2}, **keys)
    space = {"members": {"m": {"max_batch_size": 2}}}
    write_full_study(
        folder / "pipe.yaml", model="models/pipe", target=target, search_space=space, **keys
    )
    program = executable(folder / "bin" / "scripted", *script("openai_server.py"))
    os.environ["PATH"] += f":{program.parent}"
    server = {
        "commands": [["scripted", "--port", "{port}", "{model}"]],
        "devices": ["cpu"],
        "knobs": {"max_batch_size": ["--slots", "{value}"]},
    }
    write_full_study(
        folder / "llm.yaml",
        model="org/llm",
        target={"ttft_p50_ms": 200},
        workload={"prompt_tokens": 12, "output_tokens": 4},
        search_space={"servers": {"scripted": server}, "max_batch_size": 2},
        server={"protocol": "openai"},
        budget=budget,
    )
    for _ in range(2):
        cli("nightly", "plain.yaml", "--export-to", "live")
    cli("run", "unmet.yaml", code=3)
    cli("run", "pipe.yaml")
    cli("run", "llm.yaml")


def anonymise(folder: Path) -> None:
    def plain(text: str) -> str:
        text = text.replace(str(folder), "/project").replace(f'"{platform.node()}:', '"host:')
        return re.sub(rf"{tempfile.gettempdir()}/autotune-\w+", "/scratch", text)

    store = folder / ".autotune" / "autotune.db"
    with closing(sqlite3.connect(store)) as connection:
        dump = "\n".join(connection.iterdump())
    store.unlink()
    with closing(sqlite3.connect(store)) as connection:
        connection.executescript(plain(dump))
    for path in folder.rglob("*.json"):
        path.write_text(plain(path.read_text()))


def main(folder: Path, archive: Path) -> None:
    make_runs(cli := Cli(folder))
    anonymise(folder)
    printed = [[command, cli.json(*command)] for command in READERS]
    (folder / "printed.json").write_text(json.dumps(printed))

    def kept(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        made_again = entry.name.endswith(("/reports", "/nightly", "/logs", "./bin"))
        return None if made_again else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "x:xz") as packed:
        packed.add(folder, ".", filter=kept)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), ROOT / "tests" / "fixtures" / f"{sys.argv[1]}.tar.xz")
