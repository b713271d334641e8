"""The metric of token classification: the F1 score of whole entities, as seqeval finds them."""

import re

import numpy as np

from autotune.data.cells import as_objects, listed
from autotune.data.preprocess import WORD_STARTS
from autotune.data.relevance import id_text
from autotune.errors import BadInput
from autotune.quality.evaluation import Evaluation, Scoring, shown
from autotune.quality.labels import misordered, respelt
from autotune.quality.outputs import Answers
from autotune.quality.tally import Counts, Tally
from autotune.records import MEASURE
from autotune.study.arrays import Array

IGNORED = "-100"  # Transformers' label for a token that is no word's first
TAG = re.compile(r"O|[BIES](-.+)?")


def span_f1(evaluation: Evaluation, baseline: Answers) -> Scoring:
    name, classes = evaluation.output, evaluation.classes
    if (odd := [tag for tag in classes if not TAG.fullmatch(tag)]) or not classes:
        cause = (
            f"'{odd[0]}' is not O, B-, I-, E- or S-" if odd else "nothing names the model's tags"
        )
        fix = "list them in the order of its scores, such as [O, B-PER, I-PER]"
        raise BadInput(evaluation.place("classes"), cause, fix)
    truth, tokens = _words(evaluation)

    def tagged(answers: Answers) -> Array:
        rows = zip(answers.outputs[name], tokens, strict=False)
        return as_objects(_tags(np.asarray(row), at, classes) for row, at in rows)

    def tally(answers: Answers, _: Answers, right: Array) -> Tally:
        from seqeval.metrics.sequence_labeling import get_entities

        predicted = tagged(answers)
        true, said = (
            {(row, *span) for row, tags in enumerate(side) for span in get_entities(tags.tolist())}
            for side in (right, predicted)
        )
        kinds = np.array(sorted({span[1] for span in true | said}), str)
        sides = [
            (np.array([span[0] for span in side]), np.array([span[1] for span in side], str))
            for side in (true, said, true & said)
        ]
        counts, rows = Counts.of(kinds, len(right), sides), np.arange(len(right))
        return Tally(rows, counts.pooled_f1, counts.pooled_stakes, counts=counts, answers=predicted)

    said, right = (
        np.concatenate(list(side[: len(baseline)])) for side in (tagged(baseline), truth)
    )
    cut = sum(int((at < 0).sum()) for at in tokens)
    lost = f"{cut:,} words get no token, and are taken as O: see preprocess.max_tokens"
    return Scoring(
        tally,
        truth,
        MEASURE.chance_overlap_share,
        shuffle=None,
        doubt=misordered(said, right),
        both_sets=f"the labels are {shown(np.unique(right))}; the model's are {shown(classes)}",
        notes=(lost,) if cut else (),
    )


def _words(evaluation: Evaluation) -> tuple[Array, list[Array]]:
    """Return the right tags of each row's words, and the position of each word's first token.
    Rows that came tokenized have a label for each token."""
    rows, classes = evaluation.rows, evaluation.classes
    given = [list(map(id_text, listed(cell))) for cell in evaluation.labels]
    seen = sorted({tag for tags in given for tag in tags} - {IGNORED})
    known = {str(number): tag for number, tag in enumerate(classes)}
    known |= {
        word: tag for word, tag in zip(seen, respelt(seen, classes), strict=True) if tag in classes
    }
    kinds = {tag[2:] for tag in classes}  # a model may mark its entities' ends in another scheme
    known |= {w: w for w in seen if w not in known and TAG.fullmatch(w) and w[2:] in kinds}
    if odd := [tag for tag in seen if tag not in known]:
        sets = f"the labels are {shown(seen)}; the model's are {shown(classes)}"
        raise ValueError(f"the label '{odd[0]}' is not a tag of the model's: {sets}")
    starts = rows.cell(WORD_STARTS) if WORD_STARTS in rows.cells else None
    truth, tokens = [], []
    for row, tags in enumerate(given):
        at = np.arange(len(tags)) if starts is None else np.array(starts[row])
        if len(at) != len(tags):
            place = f"{evaluation.place('labels')}: {rows.place(row)}"
            raise BadInput(place, f"it has {len(at)} words and {len(tags)} tags", "tag each word")
        tokens.append(at[[tag != IGNORED for tag in tags]])
        truth.append(np.array([known[tag] for tag in tags if tag != IGNORED], str))
    return as_objects(truth), tokens


def _tags(output: Array, tokens: Array, classes: tuple[str, ...]) -> Array:
    """Return the tag that a row's output gives each word, which is that of its first token."""
    if output.dtype.kind == "f" and (output.ndim != 2 or output.shape[1] != len(classes)):
        shape = list(output.shape)
        raise ValueError(
            f"there are {len(classes)} tags, and a row's scores have the shape {shape}"
        )
    numbers = output.argmax(axis=1) if output.dtype.kind == "f" else output.ravel().astype(int)
    if tokens.max(initial=0) >= len(numbers):
        raise ValueError(f"a row has {tokens.max() + 1} labels, and {len(numbers)} tokens")
    return np.where(tokens < 0, "O", np.array(classes)[numbers[tokens]])
