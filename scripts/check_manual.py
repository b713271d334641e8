"""Run the commands of the tutorial and the recipes, as they are written in the pages.

    python scripts/check_manual.py                          # all of them
    python scripts/check_manual.py tutorial
    python scripts/check_manual.py recipes#tables --minutes 0.5

A block of `sh` is run, and a block that begins with a comment such as `# study.yaml` is saved under
that name. The section "Set up" runs before any other of its page. Its installation is passed over,
so run this in an environment with the extras `transformers` and `tabular`. The tutorial's sections
build on each other: to run them apart, give each call the same --folder.
"""

import argparse
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("tutorial", "recipes")
SET_UP = "set-up"
FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")
TRITON_PORTS = (8000, 8001, 8002)
# It stops at the first command that fails, and takes any server that it started with it.
PROLOGUE = """\
set -euo pipefail
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
autotune() {{
    printf '\\n$ autotune %s    # at %s s\\n' "$*" "$SECONDS"
    case "$1" in init | check | run | measure | nightly) set -- "$@" {overrides} ;; esac
    python -m autotune "$@"
}}
"""


@dataclass(frozen=True)
class Block:
    """A fenced block of a page. `section` is the anchor of the `##` heading above it."""

    section: str
    language: str
    text: str

    @property
    def file(self) -> str | None:
        """Return the name under which the reader is to save this block, if any."""
        named = FILE_NAME.match(self.text)
        return named[1] if named else None


def anchor(heading: str) -> str:
    """Return the name by which GitHub links to a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def blocks_of(page: str) -> list[Block]:
    tokens = MarkdownIt().parse((ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8"))
    section, blocks = "", []
    for at, token in enumerate(tokens):
        if token.type == "heading_open" and token.tag == "h2":
            section = anchor(tokens[at + 1].content)
        elif token.type == "fence":
            blocks.append(Block(section, token.info, token.content))
    return blocks


def as_shell(block: Block) -> str:
    """Return the commands that do what the reader does with a block."""
    if block.file:
        return f"printf %s {shlex.quote(block.text)} > {block.file}\n"
    is_run = block.language == "sh" and not block.text.startswith("scripts/install.sh")
    return block.text if is_run else ""


def commands_of(page: str, sections: list[str]) -> str:
    """Return the commands of those sections of a page, or with none named, of all."""
    wanted = (b for b in blocks_of(page) if not sections or b.section in (SET_UP, *sections))
    return "".join(map(as_shell, wanted))


def parts() -> list[str]:
    """List the names of all that can be run: each page, and each section that has commands."""
    sections = (f"{page}#{b.section}" for page in PAGES for b in blocks_of(page) if as_shell(b))
    return [*PAGES, *dict.fromkeys(sections)]


def taken_port() -> int | None:
    """Return one of Triton's ports that is in use, since the pages' requests would go to it."""
    for port in TRITON_PORTS:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            return port
    return None


def run(commands: str, overrides: list[str], folder: Path) -> int:
    """Run commands in a folder that stands for a clone, and return their exit code."""
    for name in ("docs", "scripts"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    flags = shlex.join(word for override in overrides for word in ("--set", override))
    users = ("AUTOTUNE_HOME", "AUTOTUNE_STORE", "AUTOTUNE_WEBHOOK")
    environment = {name: value for name, value in os.environ.items() if name not in users}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = PROLOGUE.format(overrides=flags) + commands
    return subprocess.run(["bash", "-c", script], cwd=folder, env=environment).returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PAGE[#SECTION]")
    parser.add_argument("--launch", default="embedded", help="server.launch (embedded)")
    parser.add_argument("--minutes", type=float, help="budget.minutes, in place of the pages'")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="more")
    parser.add_argument("--folder", type=Path, help="work here, and keep what is written")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in parts()]:
        parser.error(f"there is no '{unknown[0]}': use one of {', '.join(parts())}")
    overrides = [f"server.launch={options.launch}", *options.more]
    if options.minutes is not None:
        overrides.append(f"budget.minutes={options.minutes}")

    named = [part.partition("#")[::2] for part in options.parts or PAGES]
    with tempfile.TemporaryDirectory(prefix="manual-") as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for page in dict.fromkeys(page for page, _ in named):
            sections = [section for own, section in named if own == page]
            commands = commands_of(page, [] if "" in sections else sections)
            if "serve.py" in commands and (port := taken_port()):
                parser.error(f"port {port} is in use, and the {page} starts a server on it")
            began = time.monotonic()
            code = run(commands, overrides, folder)
            outcome = f"FAILED with exit code {code}" if code else "passed"
            print(f"\n{' '.join([page, *sections]).strip()}: {outcome}", end=" ")
            print(f"in {time.monotonic() - began:.0f} s", flush=True)
            if code:
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
