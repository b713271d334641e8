"""The seam between measuring and the network: what sends a deployment its requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from autotune.load.evidence import Rule
from autotune.load.generator import Timestamps, closed_loop
from autotune.load.mix import Traffic
from autotune.load.processes import open_loops
from autotune.load.transport import Address, Ledger, Payloads, Transport, Wire


class Client(Protocol):
    def open_loop(
        self,
        traffic: Traffic,
        timeout_s: float,
        rule: Rule | None,
        warmup: int,
        processes: int,
        in_flight: int,
    ) -> Timestamps:
        """Send each request at its time, expecting about `in_flight` at once. The rule, which
        sees the requests from `warmup` on, may end it early."""

    def closed_loop(
        self, payloads: Payloads, concurrency: Sequence[int], stall_s: float, keep: bool = False
    ) -> Timestamps:
        """Send request i once fewer than `concurrency[i]` are in flight, and give up when nothing
        comes back for `stall_s`. With `keep`, the ledger has the answers."""


@dataclass(frozen=True)
class SocketClient:
    """Sends requests to a real server, by the load generator."""

    wire: Wire
    address: Address

    def open_loop(
        self,
        traffic: Traffic,
        timeout_s: float,
        rule: Rule | None,
        warmup: int,
        processes: int,
        in_flight: int,
    ) -> Timestamps:
        def connect(ledger: Ledger) -> Transport:
            return self.wire.connect(self.address, ledger, in_flight // processes + 8)

        return open_loops(
            processes, connect, traffic.payloads, traffic.schedule, timeout_s, rule, warmup
        )

    def closed_loop(
        self, payloads: Payloads, concurrency: Sequence[int], stall_s: float, keep: bool = False
    ) -> Timestamps:
        ledger = Ledger([0.0] * len(concurrency), answers={} if keep else None)
        transport = self.wire.connect(self.address, ledger, max(concurrency))
        return closed_loop(transport, payloads, concurrency, stall_s)
