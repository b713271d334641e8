"""The command line with the toys added, each by one line: `python -m tests.toys ARGUMENTS`."""

from autotune.cli import main
from autotune.records.backends import BACKENDS, BackendRow
from autotune.records.knobs import KNOBS, Knob
from autotune.records.objectives import OBJECTIVES, Objective

BACKENDS["abacus"] = BackendRow("tests.toys.backend")
KNOBS.append(Knob("nap_ms", "count", (1, 100), ("execution",), "parameters.nap_ms"))
OBJECTIVES["setup"] = Objective(lambda trial: trial.setup_s, "s", noise=10)

from autotune.kinds import KINDS  # noqa: E402, since the study's keys are made from the tables
from tests.toys.kind import Unsimulated  # noqa: E402

KINDS.insert(0, Unsimulated)
main()
