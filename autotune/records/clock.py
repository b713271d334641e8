"""The time that decisions go by, so that tests can make them in virtual time."""

import time


class Clock:
    """The machine's monotonic clock. The load generator's hot loop reads its own."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
