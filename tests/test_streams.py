"""Each pitfall of an LLM's stream, on a server of known timing; and its prompts and metrics."""

import ssl

import numpy as np
import pytest
import trustme

from autotune.data.trace import read_lengths, read_trace
from autotune.errors import BadInput
from autotune.load.access import Access, Tls
from autotune.load.generating import openai_wire
from autotune.load.generator import Timestamps, closed_loop
from autotune.load.prompts import Prompts
from autotune.load.schedule import Pattern
from autotune.load.summary import summarize
from autotune.load.transport import Ledger, Stream
from autotune.quality.texts import chosen, exactly
from autotune.study.lengths import Lengths
from autotune.study.target import Target
from tests.conftest import SHARED_DATA
from tests.judging import answers, judge_of
from tests.stand_ins.openai_server import FIRST_S, serving

FIRST_MS = FIRST_S * 1e3


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


def ask(server, prompt, tokens=4, endpoint="chat", count=1, **options):
    wire = openai_wire(endpoint, model="served", **options)
    payload = wire.encode("", {"prompt": np.array([prompt], object), "tokens": np.array([tokens])})
    ledger = Ledger([0.0] * count, answers={})
    times = closed_loop(wire.connect(server.server_address, ledger, 1), [payload], [1] * count, 60)
    return summarize(times, 0, Target(ttft_p50_ms=60_000), 1, 0, "measure"), ledger


@pytest.mark.parametrize("script", ["role first", "late usage", "usage beside text", "tool call"])
def test_only_chunks_with_content_are_timed(server, script):
    probe, ledger = ask(server, script)
    assert (len(ledger.streams[0].times), ledger.answers[0]) == (4, b"abcd")
    assert probe.ttft_ms.p50 >= FIRST_MS and (probe.tokens.output, probe.tokens.prompt) == (4, 7)


def test_tokens_are_the_servers_count_and_not_the_chunks(server):
    probe, _ = ask(server, "two in a chunk")
    assert probe.tokens.per_chunk == 2
    assert probe.tpot_ms.p50 == pytest.approx(probe.itl_ms.p50 / 3, abs=0.002)


def test_tokens_that_come_at_once_or_with_no_text_still_took_their_time(server):
    probe, _ = ask(server, "all at once")
    assert probe.itl_ms.p50 == probe.ttft_ms.p50 == pytest.approx(3 * probe.tpot_ms.p50, abs=0.01)
    probe, ledger = ask(server, "blank tokens")
    stream = ledger.streams[0]
    assert len(stream.times) == 2 and stream.blank >= stream.times[1]
    assert probe.tpot_ms.p50 == pytest.approx((stream.blank - stream.times[0]) / 3e-3, abs=0.01)


def test_reasoning_counts_once_and_apart_from_the_answer(server):
    probe, ledger = ask(server, "reasoning")
    assert (probe.tokens.per_chunk, ledger.answers[0]) == (1, b"cd")
    assert probe.ttft_ms.p50 >= FIRST_MS
    stream = ledger.streams[0]
    assert stream.answered == stream.times[2]
    assert probe.ttft_ms.p50 + (stream.answered - stream.times[0]) * 1e3 >= 2 * FIRST_MS


def test_the_wait_for_an_answer_is_told_only_where_reasoning_comes_first():
    def figures(answered):
        stream, due = Stream([7.05, 7.06, 7.11, 7.12], answered, tokens=4), np.array([2.0])
        times = Timestamps(due, due, due + 0.12, Ledger([7.12], streams={0: stream}), start=5)
        return summarize(times, 0, Target(ttft_p50_ms=100), 1, 0, "measure")

    reasoned, plain = figures(7.11), figures(7.05)
    assert (reasoned.ttft_ms.p50, reasoned.first_answer_ms.p50) == (50, 110)
    assert (plain.ttft_ms.p50, plain.first_answer_ms) == (50, None)


def test_events_and_characters_may_be_split_between_reads(server):
    probe, ledger = ask(server, "byte by byte")
    assert (probe.errors, ledger.answers[0].decode()) == (0, "é日cd")


def test_what_is_missing_is_not_zero(server):
    one, none = ask(server, "one token", tokens=1)[0], ask(server, "no text")[0]
    assert one.met_target and (one.tpot_ms.p50, one.itl_ms.p50) == (None, None)
    assert not none.met_target and none.ttft_ms.p50 is None


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("stops early", "made 2 tokens of the 4"),
        ("no usage", "tells no usage"),
        ("error midway", "out of memory"),
        ("cut off", "cut off"),
        ("ends unfinished", "cut off"),
        ("not json", "malformed"),
        ("too long", "HTTP 400: it exceeds the context"),
    ],
)
def test_failures_despite_the_status(server, script, words):
    probe, _ = ask(server, script)
    assert words in probe.first_error and not probe.met_target and probe.ttft_ms.p50 is None


def test_what_a_request_asks_for(server):
    ask(server, "a b", endpoint="completions", forcing={"nvext": {"ignore_eos": True}})
    sent = server.requests[-1]
    assert (sent["prompt"], sent["max_tokens"], sent["temperature"]) == ("a b", 4, 0)
    assert sent["ignore_eos"] and sent["nvext"] and sent["stream_options"]["include_usage"]


def test_tls_and_replicas_by_turns(server, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(context) as secure, serving() as first, serving() as second:
        assert ask(secure, "a", count=3, access=Access(tls=Tls(tmp_path / "ca.pem")))[0].errors == 0
        ask(first, "a", count=4, replicas=[first.server_address, second.server_address])
    assert (len(first.requests), len(second.requests)) == (2, 2)


def prompts(texts=(), shared=0, lengths=None):
    lengths = lengths or (Lengths(mean=40), Lengths(min=3, max=9))
    return Prompts([], lambda prompt, tokens: (prompt, tokens), texts, *lengths, shared)


@pytest.mark.parametrize("texts", [(), ["one and the same long prompt, in each of the rows"]])
def test_no_prefix_comes_twice_unless_a_share_is_stated(texts):
    mix = prompts(texts)
    first, again = (mix.traffic(Pattern(), 5, 50, seed=1).payloads for _ in "12")
    assert [tokens for _, tokens in first] == [tokens for _, tokens in again]
    assert {tokens for _, tokens in first} == set(range(3, 10))
    assert len({tuple(prompt.split()[:4]) for prompt, _ in (*first, *again, *mix.own(20))}) == 120
    halves = [prompt.split() for prompt, _ in prompts(texts, shared=0.5).own(20)]
    common = 5 if texts else 20
    assert [len({tuple(words[:n]) for words in halves}) for n in (common, common + 4)] == [1, 20]


def test_a_shared_prefix_needs_no_spaces():
    assert all(prompt.startswith("东" * 50) for prompt, _ in prompts(["东" * 100], 0.5).own(3))


def test_a_traces_lengths_stay_with_their_arrivals(tmp_path):
    rows = [f"{n * n};{n};{2 * n}" for n in reversed(range(3, 123))]
    (path := tmp_path / "t.csv").write_text("\n".join(["time; Prompt Tokens;output_tokens", *rows]))
    pattern = Pattern(trace=read_trace(path, None, "").gaps)
    traffic = prompts(lengths=read_lengths(path, None, "")).traffic(pattern, 1, 30, seed=3)
    counts = np.array([(len(prompt.split()), tokens) for prompt, tokens in traffic.payloads])
    assert (counts[:, 1] == 2 * counts[:, 0]).all()
    assert np.ptp(np.diff(traffic.schedule, prepend=0) / (2 * counts[:, 0] - 1)) < 1e-9
    path.write_text(path.read_text().replace(";7;", ";1.234;"))
    with pytest.raises(BadInput, match=r"t\.csv:117: '1\.234' is not a number of tokens"):
        read_lengths(path, None, "")


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the public trace is not beside the clone")
def test_the_public_trace():
    prompt, output = read_lengths(SHARED_DATA / "azure-llm-trace" / "conversation.csv", None, "")
    assert (prompt[0], output[0]) == (396, 109)


def test_a_distribution_has_its_mean_and_deviation():
    drawn = Lengths(mean=200, std=80).draw(np.random.default_rng(0), 20_000)
    assert (drawn.mean(), drawn.std()) == pytest.approx((200, 80), rel=0.03)


def test_text_metrics():
    texts = np.array([" Paris.", "42.0", "Paris, France"], object)
    assert exactly(texts, np.array(["paris", "42", "Paris"])).tolist() == [True, True, False]
    texts = np.array(["b", "I think A cat is (C).", "Answer: A", "I'm unsure", "Because"], object)
    assert chosen(texts, np.array(["B", "c", "0", "I", "B"])).tolist() == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("metric", "text", "label"),
    [
        *(
            (exactly, *pair)
            for pair in [
                ("1,000", "1e3"),
                (".5", "0.50"),
                ("\u22125", "-5"),
                ("Paris .", "paris"),
                ("cafe\u0301", "caf\xe9"),
            ]
        ),
        *((chosen, text, "A") for text in ["A is right.", "The answer is A because B is not"]),
        *(
            (chosen, text, "B")
            for text in [
                "b) Rome",
                "Answer: b",
                "_B_",
                "答案是B",
                "<think>A? No.</think>B",
                "The answer is a cat, so B",
                "e.g. B",
            ]
        ),
    ],
)
def test_answers_as_models_write_them(metric, text, label):
    assert metric(np.array([text, text], object), np.array([label, "C"])).tolist() == [True, False]


def test_a_judge_of_texts_refuses_to_be_blind():
    def judge(*rows):
        texts, labels = np.array(rows, object), np.array(["a", "b", "c"])
        return judge_of("exact_match", texts, labels, of_texts=True)

    with pytest.raises(BadInput, match="answers are empty"):
        judge("", "<think>and so on", "c")
    with pytest.raises(BadInput, match=r"is 0, no better than.*answers such as 'It is a'"):
        judge("It is a", "It is b", "It is c")
    same = answers(np.array([*"abc"], object))
    assert judge(*"abc").assess(same, same).verdict == "inconclusive"
