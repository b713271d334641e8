import socket
import time
from contextlib import closing

import numpy as np
import pytest

from autotune.load import generator
from autotune.load.evidence import Sequential, allowed_misses, fewest_requests
from autotune.load.http import HttpTransport
from autotune.load.schedule import Pattern
from autotune.load.summary import summarize
from autotune.load.transport import Ledger
from autotune.study.target import Target

TARGET = Target(p99_ms=50)


class FakeTransport:
    """A single queue on a clock of its own. Sending takes `send_s`, and serving `service_s`."""

    capacity = 10_000

    def __init__(self, monkeypatch, requests, service_s, send_s=1e-6):
        self.ledger = Ledger([0.0] * requests)
        self.now, self.service_s, self.send_s = 1.0, service_s, send_s
        self.due, self.payloads, self.most_in_flight = {}, [], 0
        monkeypatch.setattr(generator, "perf_counter", lambda: self.now)

    @property
    def in_flight(self):
        return len(self.due)

    def send(self, index, payload):
        self.now += self.send_s
        self.due[index] = max([self.now, *self.due.values()]) + self.service_s
        self.payloads.append(payload)
        self.most_in_flight = max(self.most_in_flight, self.in_flight)

    def wait(self, seconds):
        self.now = max(self.now, min([self.now + seconds, *self.due.values()])) + 1e-9
        for index in [index for index, due in self.due.items() if due <= self.now]:
            self.ledger.ended[index] = self.due.pop(index)

    def abandon(self, index, reason):
        del self.due[index]
        self.ledger.ended[index], self.ledger.errors[index] = self.now, reason

    def close(self):
        pass


def probe(transport, rate, timeout_s=100, payloads=(b"a", b"b", b"c"), **options):
    times = Pattern(0).schedule(rate, len(transport.ledger.ended), 0)
    stamps = generator.open_loop(transport, payloads, times, timeout_s, **options)
    return summarize(stamps, 0, TARGET, rate, 0, "measure")


@pytest.mark.parametrize("burstiness", [0, 1, 3])
def test_schedules(burstiness):
    schedule = Pattern(burstiness).schedule
    gaps = np.diff(schedule(200, 50_000, seed=1))
    assert gaps.mean() == pytest.approx(1 / 200, rel=0.001)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness, abs=0.1)
    assert (schedule(9, 99, seed=1) == schedule(9, 99, seed=1)).all()


@pytest.mark.parametrize(("misses", "requests"), [(0, 459), (1, 662), (5, 1307), (100, 12571)])
def test_mlperfs_published_counts(misses, requests):
    assert allowed_misses(requests, 0.99) == misses
    assert allowed_misses(requests - 1, 0.99) == misses - 1
    assert fewest_requests(0.99) == 459


def test_a_server_that_keeps_up(monkeypatch):
    transport = FakeTransport(monkeypatch, 500, service_s=0.004)
    found = probe(transport, rate=100)
    assert found.latency_ms.p99 == pytest.approx(4, abs=0.01)
    assert found.proven and not found.client_limited
    assert transport.payloads[:4] == [b"a", b"b", b"c", b"a"]


def test_too_few_requests_meet_the_target_without_proving_it(monkeypatch):
    found = probe(FakeTransport(monkeypatch, 400, service_s=0.004), rate=100)
    assert found.met_target and not found.proven


def test_requests_leave_whether_or_not_earlier_ones_returned(monkeypatch):
    found = probe(FakeTransport(monkeypatch, 200, service_s=0.02), rate=100)
    assert found.send_lag_ms.p99 < 0.01
    assert found.latency_ms.p99 == pytest.approx(1990, rel=0.01)
    assert found.achieved_rps == pytest.approx(50, rel=0.01)


def test_the_generators_own_lag_counts_and_is_reported(monkeypatch):
    found = probe(FakeTransport(monkeypatch, 200, service_s=0.0001, send_s=0.002), rate=1000)
    assert found.latency_ms.p99 > 190
    assert found.client_limited and not found.met_target


def test_a_hopeless_probe_is_cut_short(monkeypatch):
    transport = FakeTransport(monkeypatch, 5000, service_s=0.02)
    found = probe(transport, rate=100, rule=Sequential(0.05, 10, []))
    assert found.cut_short and not found.proven
    assert 10 < found.requests < 30


def test_a_probe_ends_once_it_has_proved_the_target(monkeypatch):
    transport = FakeTransport(monkeypatch, 5000, service_s=0.004)
    found = probe(transport, rate=100, rule=Sequential(0.05, 10, [(459, 0)]))
    assert found.proven and not found.cut_short
    assert 459 <= found.requests < 470


def test_under_overload_the_bytes_in_flight_are_bounded_and_the_server_is_blamed(monkeypatch):
    transport, image = FakeTransport(monkeypatch, 5000, service_s=0.01), bytes(600_000)
    found = probe(transport, rate=1000, timeout_s=2, payloads=[image])
    assert transport.most_in_flight * len(image) <= generator.MOST_BYTES_IN_FLIGHT
    assert found.requests == 5000 and len(transport.payloads) < 1500
    assert found.errors > 4500 and not found.client_limited
    assert found.seconds < 8
    assert found.late_answers > 300 and found.unsent == 5000 - len(transport.payloads)


def test_a_trace_keeps_its_gaps_in_their_order():
    gaps = np.diff(Pattern(trace=np.array([0.2, 0.3, 2.5])).schedule(10, 9, seed=0))
    assert np.roll(gaps[:3], -gaps[:3].argmin()) == pytest.approx([0.02, 0.03, 0.25])
    assert gaps[3:6] == pytest.approx(gaps[:3])


def test_a_timeout_is_an_error_and_a_miss(monkeypatch):
    found = probe(FakeTransport(monkeypatch, 20, service_s=999), rate=100, timeout_s=1)
    assert (found.errors, found.latency_ms.p50, found.achieved_rps) == (20, None, 0)
    assert found.first_error == "no answer within 1000 ms"


def test_a_closed_loop_holds_its_concurrency_and_gives_up_on_silence(monkeypatch):
    transport = FakeTransport(monkeypatch, 50, service_s=0.01)
    assert not generator.closed_loop(transport, [b""], [4] * 50, stall_s=1).cut_short
    assert transport.most_in_flight == 4
    hung = generator.closed_loop(FakeTransport(monkeypatch, 50, 999), [b""], [4] * 50, stall_s=1)
    assert hung.cut_short and len(hung.ledger.errors) == 4


def test_an_answer_that_waited_to_be_read_is_timed_by_its_arrival():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ledger = Ledger([0.0] * 50)
        with closing(HttpTransport(listener.getsockname(), ledger, 1)) as transport:
            served, earlier = listener.accept()[0], 0
            for index in range(50):  # the kernel takes a moment to turn its stamps on
                transport.send(index, b"request")
                answered = time.perf_counter()
                served.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
                time.sleep(0.002)
                read = time.perf_counter()
                while transport.in_flight:
                    transport.wait(0)
                assert answered < ledger.ended[index]
                earlier += ledger.ended[index] < read
            served.close()
    assert earlier and not ledger.errors
