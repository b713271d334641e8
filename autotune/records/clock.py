"""The time that decisions go by, so that tests can make them in virtual time."""

import time


class Clock:
    """Reads and waits on the machine's monotonic clock. The load generator does not use it."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
