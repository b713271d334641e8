"""An LLM's quality by log-probabilities, and the true lengths of its prompts."""

import json
import math

import numpy as np
import pytest
import yaml
from scipy.special import softmax
from scipy.stats import entropy

from autotune.errors import BadInput
from autotune.kinds import prepare
from autotune.kinds.baseline import as_settled, open_bench
from autotune.load.prompts import Prompts
from autotune.load.schedule import Pattern
from autotune.quality.divergence import divergences
from autotune.quality.outputs import Answers
from autotune.quality.setup import settle
from autotune.study.lengths import Lengths
from autotune.study.reader import read_study
from tests.stand_ins.openai_server import serving

ROWS, TOKENS, VOCABULARY = 96, 12, 100
ANY = {"search_space": {"servers": {"x": {"commands": [["true"]], "devices": ["cpu"]}}}}


def likeliest(chances):
    top = np.argsort(-chances)[:20]
    return str(top[0]), {str(token): chances[token] for token in top}


def answers(logits):
    rows = [list(map(likeliest, softmax(row, axis=-1))) for row in logits]
    texts = [" ".join(token for token, _ in row).encode() for row in rows]
    told = ([(t, [(k, math.log(p)) for k, p in top.items()]) for t, top in row] for row in rows)
    logprobs = [json.dumps(row).encode() for row in told]
    return Answers({"text": np.array(texts, object), "logprobs": np.array(logprobs, object)})


def job_with(folder, keys=ANY, **quality):
    rows = [{"prompt": f"say w{n}", "label": f"w{n}"} for n in range(ROWS)]
    (folder / "eval.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = {"model": "served", "target": {"ttft_p50_ms": 900}, **keys}
    study["quality"] = {"data": "eval.jsonl", **quality}
    (folder / "s.yaml").write_text(yaml.safe_dump(study))
    return prepare(read_study(folder / "s.yaml"))


@pytest.mark.parametrize("noise", [0.05, 0.5, 5])
def test_the_estimate_is_near_the_true_divergence_and_not_over_it(noise):
    random = np.random.default_rng(0)
    logits = 4 * random.normal(size=(100, VOCABULARY))
    sides = softmax([logits, logits + noise * random.normal(size=logits.shape)], axis=-1)
    found = [divergences([likeliest(p)], [likeliest(q)])[0] for p, q in zip(*sides, strict=True)]
    assert 0.65 < np.mean(found) / entropy(*sides, axis=-1).mean() <= 1


def test_positions_count_up_to_the_first_differing_token():
    same, other = ("a", {"a": 0.9, "b": 0.1}), ("b", {"a": 0.4, "b": 0.6})
    parted = entropy([0.9, 0.1], [0.4, 0.6])
    assert divergences([same] * 4, [same, other, same, other]) == pytest.approx(
        [0, parted], abs=1e-6
    )
    ended = entropy([0.9, 0.1], [0.5, 0.5])
    assert divergences([same] * 4, [same]) == pytest.approx([0, ended], abs=1e-6)
    for drafted in ([same], [same, other]):  # the server left out some of an equal answer's
        assert divergences([same] * 4, drafted, True) == pytest.approx([0], abs=1e-6)


def test_lists_with_no_token_in_common_are_far_apart():
    assert divergences([("a", {"a": 0.99})], [("b", {"b": 0.98, "c": 0.01})])[0] > 4


def test_rounding_passes_where_agreement_would_fail_and_real_harm_does_not(tmp_path):
    random = np.random.default_rng(1)
    logits = 3 * random.normal(size=(ROWS, TOKENS, VOCABULARY))
    baseline = answers(logits)
    judge = settle(job_with(tmp_path, metric="kl_divergence").judge, baseline)

    def judged(noise):
        return judge.assess(answers(logits + noise * random.normal(size=logits.shape)), baseline)

    rounded, harmed = judged(0.1), judged(0.6)
    assert rounded.verdict == "pass" and rounded.flipped_share > 0.1 and rounded.max_drop == 0.02
    assert 0 < rounded.interval[0] < rounded.delta < rounded.interval[1] < 0.01
    assert harmed.verdict == "fail" and harmed.interval[0] > 0.02
    silent = Answers({name: np.array([b""] * ROWS, object) for name in baseline.outputs})
    assert (
        found := judge.assess(silent, baseline)
    ).verdict == "fail" and found.metric == "agreement"


def test_the_baseline_against_itself_is_the_floor(tmp_path):
    random = np.random.default_rng(2)
    logits = 3 * random.normal(size=(ROWS, TOKENS, VOCABULARY))
    first, second, third = (answers(logits + 0.2 * random.normal(size=logits.shape)) for _ in "123")
    judge = settle(job_with(tmp_path, metric="kl_divergence").judge, second)
    few, alike = slice(ROWS // 4), answers(logits)
    assert judge.repeats(alike.take(few), alike) and not judge.repeats(first.take(few), second)
    assert not judge.fallback.repeats(alike.take(few), alike)
    assert judge.assess(third, second).verdict == "fail"
    found = judge.held_to(first).assess(third, second)
    assert found.score > 0.02 and abs(found.delta) < 0.01 and found.verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logprobs", "endpoint", "metric"),
    [
        ("given", "chat", "kl_divergence"),
        ("given", "completions", "kl_divergence"),
        ("ignored", "chat", "agreement"),
        ("refused", "chat", "agreement"),
    ],
)
def test_a_server_without_them_is_judged_by_agreement(tmp_path, logprobs, endpoint, metric):
    with serving() as server:
        server.logprobs = logprobs
        attach = {"url": f"http://127.0.0.1:{server.server_port}/v1", "endpoint": endpoint}
        job = job_with(tmp_path, {"server": attach}, metric="kl_divergence")
        found = (bench := open_bench(job, tmp_path / "cache")).score(job.space.baseline)
    assert (found.metric, found.verdict) == (metric, "pass")
    is_told = any("no log-probabilities" in note.words for note in as_settled(job, bench).notes)
    assert is_told == (metric == "agreement")


def test_only_a_new_study_without_labels_gets_it(tmp_path):
    job = job_with(tmp_path)
    assert job.judge.metric.name == "agreement"
    assert job.implied == {"metric": "kl_divergence", "max_drop": 0.02}
    assert not job_with(tmp_path, labels="label").implied
    with pytest.raises(BadInput, match="a share of it allows nothing"):
        job_with(tmp_path, metric="kl_divergence", max_drop="5%")


def test_with_labels_a_flip_is_between_right_and_wrong(tmp_path):
    judge = job_with(tmp_path, labels="label").judge

    def said(wrong, word):
        texts = [word if n in wrong else label for n, label in enumerate(judge.evaluation.labels)]
        return Answers({"text": np.array(texts, object)})

    judge = settle(judge, baseline := said(range(6), "no"))
    found = judge.assess(said(range(3, 9), "never"), baseline)
    assert (found.delta, found.flipped_share) == (0, 6 / ROWS)


def fitted(count, tokens):
    prompts = Prompts([b""], lambda text, _: text.encode(), (), tokens, Lengths(mean=4))
    prompts.fit(lambda request: count(request.decode()))
    return prompts, [count(p.decode()) for p in prompts.traffic(Pattern(), 1, 200, 0).payloads]


def with_template(text):
    """Count as a tokenizer does that splits long words, in a chat template of 30 tokens."""
    return 30 + sum(1 + (len(word) > 5) + (len(word) > 7) for word in text.split())


def test_prompts_have_the_stated_tokens_by_the_servers_count():
    prompts, counts = fitted(with_template, Lengths(mean=100))
    assert set(counts) == {100} and not list(prompts.notes())


@pytest.mark.parametrize(
    ("count", "tokens", "mean", "words"),
    [
        (with_template, 8, 33, "no prompt has under 33 tokens"),
        (len, 500, 500, "only on average"),
        (lambda _: 0, 50, 0, "each word is taken for one"),
    ],
)
def test_lengths_that_cannot_be_had_are_told(count, tokens, mean, words):
    prompts, counts = fitted(count, Lengths(mean=tokens))
    assert np.mean(counts) == pytest.approx(mean, rel=0.02) and words in next(prompts.notes())
