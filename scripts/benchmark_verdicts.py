"""Print how often a worse variant, and a sound one, pass a bar of 1%, for each built-in metric.

    python scripts/benchmark_verdicts.py [--draws N] [METRIC...]

It exits with 1 if a worse one passes in over 5% of any kind of sample, or a sound one in under 90%.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.benchmarks.verdict_tasks import TASKS
from scripts.benchmarks.verdicts import FAULTS, ROWS, Simulation

SOUND_ROWS = 3000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("metrics", nargs="*", metavar="METRIC", help=" | ".join(TASKS))
    parser.add_argument("--draws", type=int, default=200, help="ten times as many for a mean")
    options, is_met = parser.parse_args(), True
    if unknown := set(options.metrics) - set(TASKS):
        parser.error(f"there is no task for {unknown.pop()}")
    print(f"| metric | samples | bars lost | {' | '.join(FAULTS)} | sound |\n{'|---' * 7}|")
    for name in options.metrics or TASKS:
        simulation, cells = Simulation(name), []
        draws = options.draws * (10 if simulation.is_quick else 1)
        for kind in FAULTS:
            rates = {rows: simulation.pass_rate(kind, rows, draws) for rows in ROWS}
            rows = max(rates, key=rates.__getitem__)
            cells.append(f"{rates[rows]:.1%}, on {rows:,}" if rates[rows] else "0")
            is_met &= rates[rows] <= 0.05
        is_met &= (sound := simulation.pass_rate("sound", SOUND_ROWS, draws)) >= 0.9
        cells = [name, f"{draws:,}", f"{simulation.bars_lost:.2f}", *cells, f"{sound:.1%}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
