"""Frozen values, by subject. The tables of backends, knobs and objectives are modules here too."""

from autotune.records.base import BASELINE, DEPLOYED, Record, digest
from autotune.records.changes import (
    Change,
    Comparison,
    Difference,
    Effect,
    Explanation,
    Insights,
    Night,
)
from autotune.records.clock import Clock
from autotune.records.config import MAIN, Config, Variant
from autotune.records.decision import Decision, decided
from autotune.records.deployment import Contents, Hold, ModelStatus
from autotune.records.policy import MEASURE, SEARCH
from autotune.records.probe import GpuUse, LatencySplit, Observed, Percentiles, Probe, Stage, Tokens
from autotune.records.proof import Gain, Gains, Soak, Speed, Stalls, Visit
from autotune.records.quality import (
    BatchedCheck,
    CollapsedClass,
    Movement,
    Quality,
    Score,
    Slice,
    Verdict,
)
from autotune.records.run import Caveat, Conditions, LeftOut, NearestMiss, Plan, Rejected, Run
from autotune.records.trial import Artifact, Burst, ExpectedLoad, Failure, LimitedBy, Timing, Trial
