"""How quick, how good and how safe is a run, on models whose truth is known?

    python scripts/benchmark_virtual.py [--seeds N] [--unseen] [--only PART] [MODEL ...]

Tunes the models of tests/virtual/catalogue.py on a fake clock, and prints Markdown tables. Other
load on the machine changes only how long this takes.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.benchmarks import table
from scripts.benchmarks.virtual import EVERY, PARTS, goals, measure, tables
from tests.virtual.catalogue import MODELS, UNSEEN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"by default: {', '.join(MODELS)}")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--unseen", action="store_true", help="add the models that are held back")
    parser.add_argument("--only", action="append", choices=PARTS)
    options = parser.parse_args()
    if options.seeds < 1 or not EVERY.keys() >= set(options.models):
        parser.error(f"give 1 seed or more, and models from: {', '.join(EVERY)}")
    names = options.models or [*MODELS, *(UNSEEN if options.unseen else ())]
    measured = measure(names, options.seeds, options.only or list(PARTS))
    print(*table.goal_lines(goals(measured)), *tables(measured), sep="\n")


if __name__ == "__main__":
    main()
