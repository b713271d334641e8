"""Divides the GPU benchmark's time among its models, and among the steps of each."""

from dataclasses import dataclass

STOPPING_S = 8  # for an interrupted command to end, before it is killed
READING_S = 12  # to read a stopped run from the store, and write its report
CLOSING_S = 3  # to write the table and remove the scratch files
REPLAY_S = 10
# A model may take this multiple of its even share, so that a late study is not lost to a cut.
OVERRUN = 1.3
# A deployment starts a server, and then PyTorch in each instance, and warms them up.
STARTUPS_PER_DEPLOYMENT = 1.5
# The winner's burst may fall past the study's budget. Then come export, replay and the bare loop.
DEPLOYMENTS_AFTER_BUDGET = 4
# Five commands start, the last probes end past the budget, and the replay and the bare loop run.
OTHER_S = 55 + REPLAY_S
LEAST_BUDGET_S = 20


@dataclass(frozen=True)
class Slot:
    """The times, on the monotonic clock, that one model's steps must keep to."""

    aim: float  # when they are planned to end
    end: float  # when nothing of them may still be running

    @property
    def stop_commands_at(self) -> float:
        """Return when a command must be interrupted, so that it has gone by the end."""
        return self.end - STOPPING_S

    @property
    def stop_study_at(self) -> float:
        """Return when the study must be interrupted, so that what it stored can be reported."""
        return self.stop_commands_at - READING_S - STOPPING_S


def next_slot(now: float, deadline: float, models_left: int) -> Slot:
    """Give the next model its share of the time that is left. What it does not use is passed on."""
    last = deadline - CLOSING_S
    share = (last - now) / models_left
    end = min(last, now + OVERRUN * share)
    return Slot(aim=min(now + share, end - STOPPING_S), end=end)


def budget_minutes(now: float, slot: Slot, startup_s: float) -> float:
    """Return the study's budget: the slot's time, less what the steps after it should take.

    `startup_s` is how long a process takes here to import PyTorch and compute on the device.
    """
    afterwards_s = DEPLOYMENTS_AFTER_BUDGET * STARTUPS_PER_DEPLOYMENT * startup_s + OTHER_S
    return round(max(LEAST_BUDGET_S, slot.aim - now - afterwards_s) / 60, 2)
