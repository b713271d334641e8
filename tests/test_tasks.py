"""Embeddings, rerankers, token classification, detection and the user's function: from the files
that people have, to scores that equal those of the field's libraries."""

import contextlib
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.stats import spearmanr
from seqeval.metrics import f1_score
from sklearn.metrics import ndcg_score
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from autotune.data.cells import as_objects, listed
from autotune.errors import BadInput
from autotune.quality.embeddings import pooled
from autotune.quality.setup import settle
from tests.judging import answers, assessed, judge_of, rows_of, scored
from tests.servers import job_for

RANDOM = np.random.default_rng(0)
VOCABULARY = ["[UNK]", "[CLS]", "ann", "##a", "lee", "in", "rome", "is", "new", "york"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def declared(folder, inputs, outputs):
    """Write a model that is never served: only its signature is read."""
    (folder / "m" / "1").mkdir(parents=True)
    (folder / "m" / "1" / "model.py").write_text("class TritonPythonModel: ...\n")
    sides = (("input", inputs), ("output", outputs))
    lines = (
        f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} }}\n'
        for side, tensors in sides
        for name, (kind, dims) in tensors.items()
    )
    (folder / "m" / "config.pbtxt").write_text(
        'backend: "python" max_batch_size: 4\n' + "".join(lines)
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


def score_of(job, outputs, corpus=None):
    """Return a job's baseline, given outputs for the rows in their file's order."""
    order = job.data.evaluation.positions
    baseline = answers(outputs, corpus).take(order)
    if corpus is not None and job.study.quality.pairs:
        baseline = replace(baseline, corpus=corpus[order])
    return settle(job.judge, baseline).assess(baseline, baseline)


@pytest.mark.parametrize(
    ("how", "mask", "expected"),
    [
        ("mean", {"attention_mask": [1, 1, 0]}, 2),
        ("mean", {"padding_mask": [0, 0, 1]}, 2),
        ("mean", {}, 4),
        ("max", {"attention_mask": [1, 1, 0]}, 3),
        ("cls", {"attention_mask": [0, 1, 1]}, 3),
        ("last", {"attention_mask": [1, 1, 0]}, 3),
    ],
)
def test_pooling_leaves_out_padding(how, mask, expected):
    request = {name: np.array([values]) for name, values in mask.items()}
    assert pooled(np.array([[[1.0], [3], [8]]]), request, how).tolist() == [[expected]]


@pytest.mark.parametrize("normalize", [True, False])
def test_spearman_on_pairs(tmp_path, normalize):
    declared(tmp_path, {"TEXT": ("STRING", [1])}, {"y": ("FP32", [8])})
    first, second = RANDOM.normal(size=(2, 200, 8))
    products = (first * second).sum(axis=1)
    labels = (products + RANDOM.normal(size=200)).round(1)
    lines = (f"a {n},b {n},{label}\n" for n, label in enumerate(labels))
    (tmp_path / "sts.csv").write_text("one,Two,score\n" + "".join(lines))
    keys = {"data": "sts.csv", "pairs": ["one", "two"], "labels": "score", "normalize": normalize}
    job = job_for(tmp_path, quality=keys)
    rows = job.data.evaluation
    texts = [side.request(0)["TEXT"].item().decode() for side in (rows, rows.second)]
    assert texts == [f"a {rows.positions[0]}", f"b {rows.positions[0]}"]
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1) if normalize else 1
    found = score_of(job, first, second)
    assert found.metric == "spearman"
    assert found.score == pytest.approx(spearmanr(products / lengths, labels)[0])


DOCUMENTS, RIGHT = RANDOM.normal(size=(60, 16)), RANDOM.integers(0, 59, 120)
QUERIES = DOCUMENTS[RIGHT] + RANDOM.normal(0, 1.3, (120, 16))
SIMILARITIES = QUERIES @ (DOCUMENTS / np.linalg.norm(DOCUMENTS, axis=1, keepdims=True)).T
GRADED = 2 * np.eye(60)[RIGHT] + np.eye(60)[RIGHT + 1]


def retrieval_job(folder, label, corpus_id="_id", **keys):
    declared(folder, {"text": ("STRING", [1])}, {"y": ("FP32", [16])})
    documents = ({corpus_id: f"d{n}", "text": f"document {n}"} for n in range(60))
    queries = ({"_id": n, "text": f"query {n}", "label": label(d)} for n, d in enumerate(RIGHT))
    files = write_rows(folder / "q.jsonl", queries), write_rows(folder / "c.jsonl", documents)
    keys |= {} if "qrels" in keys else {"labels": "label"}
    return job_for(folder, quality=dict(zip(("data", "corpus"), files, strict=True)) | keys)


@pytest.mark.parametrize(
    ("label", "grades"),
    [
        (lambda d: f"d{d}", GRADED == 2),
        (lambda d: [f"d{d}", f"d{d + 1}"], GRADED > 0),
        (lambda d: f"['d{d}' 'd{d + 1}']", GRADED > 0),
        (lambda d: {f"d{d}": 2, f"d{d + 1}": 1}, GRADED),
    ],
)
def test_retrieval(tmp_path, label, grades):
    job = retrieval_job(tmp_path, label, report=["recall@5", "mrr", "mrr@3"])
    found, ranked = score_of(job, QUERIES, DOCUMENTS), np.argsort(-SIMILARITIES, axis=1)
    assert found.metric == "ndcg@10"
    assert found.score == pytest.approx(ndcg_score(grades, SIMILARITIES, k=10))
    hits = np.take_along_axis(grades > 0, ranked, axis=1)
    ranks = hits.argmax(axis=1) + 1
    expected = hits[:, :5].sum() / hits.sum(), np.mean(1 / ranks), np.mean((ranks <= 3) / ranks)
    assert [each.score for each in found.report.values()] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("query-id\tcorpus-id\tscore\r\n", "{}\t{}\t{}\r\n"),
        ("", "{} 0 {} {}\n"),
        ("\ufeffJudged in May\nScore;doc_id;qid;by\n", "{2};{1};{0};a model\n"),
    ],
)
def test_qrels_as_beir_and_trec_write_them(tmp_path, head, line):
    pairs = zip(*np.nonzero(GRADED[:100]), strict=True)
    lines = (line.format(q, f"d{d}", int(GRADED[q, d])) for q, d in pairs)
    (tmp_path / "qrels.tsv").write_bytes((head + "".join(lines)).encode())
    job = retrieval_job(tmp_path, str, qrels="qrels.tsv")
    expected = ndcg_score(GRADED[:100], SIMILARITIES[:100], k=10)
    assert score_of(job, QUERIES, DOCUMENTS).score == pytest.approx(expected)
    assert any("20 queries that qrels.tsv lacks" in note.words for note in job.notes)


@pytest.mark.parametrize(
    ("label", "keys", "message"),
    [
        (int, {}, "not in the corpus: the labels name '0'.*the corpus has 'd0'"),
        (lambda d: f"d{(d + 7) % 60}", {}, "which chance could give"),
        (lambda d: {f"d{d}": 0.5}, {}, r"line \d+ of q.jsonl: the grade 0.5 is not a whole"),
        (lambda d: f"d{d}", {"corpus_id": "key"}, "c.jsonl has no column _id or"),
    ],
)
def test_relevance_that_does_not_fit_is_refused(tmp_path, label, keys, message):
    with pytest.raises(BadInput, match=message):
        score_of(retrieval_job(tmp_path, label, **keys), QUERIES, DOCUMENTS)


def test_a_hold_out_takes_no_document(tmp_path):
    data = retrieval_job(tmp_path, lambda d: f"d{d}").data.with_calibration()
    assert (len(data.calibration), len(data.evaluation), len(data.corpus)) == (24, 96, 60)


def test_a_reranker_is_scored_by_query_and_no_query_is_split(tmp_path):
    declared(tmp_path, {"x": ("FP32", [1])}, {"y": ("FP32", [1])})
    grades = RANDOM.permuted(np.tile([2, 1, 0, 0, 0, 0, 0], (50, 1)), axis=1)
    scores = grades + RANDOM.normal(size=grades.shape)
    rows = ({"x": n, "query": f"q{n % 50}", "grade": int(g)} for n, g in enumerate(grades.T.flat))
    keys = {"labels": "grade", "group_by": "query", "metric": "ndcg@3", "min_rows": 10_000}
    job = job_for(tmp_path, quality={"data": write_rows(tmp_path / "r.jsonl", rows), **keys})
    found = score_of(job, scores.T.reshape(-1, 1))
    assert found.score == pytest.approx(ndcg_score(grades, scores, k=3))
    assert (found.rows, found.independent_rows) == (350, 50)
    data = job.data.with_calibration()
    assert set(np.unique(data.evaluation.groups, return_counts=True)[1]) == {7}
    assert [data.evaluation.cut(count) for count in (1, 7, 128)] == [7, 7, 133]
    with pytest.raises(BadInput, match="ndcg@3 needs queries"):
        job_for(tmp_path, quality={"data": "r.jsonl", **keys, "group_by": None})


def tagger_job(folder, rows, name="d.jsonl", max_tokens=None, **keys):
    declared(folder, {"input_ids": ("INT64", [-1])}, {"y": ("FP32", [-1, 5])})
    tokenizer = Tokenizer(
        models.WordPiece({w: n for n, w in enumerate(VOCABULARY)}, unk_token="[UNK]")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A", special_tokens=[("[CLS]", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    if name.endswith(".csv"):
        (folder / name).write_text("tokens,tags\n" + "".join(f'"{w}","{t}"\n' for w, t in rows))
    else:
        write_rows(folder / name, ({"tokens": words, "tags": tags} for words, tags in rows))
    quality = {"data": name, "labels": "tags", "metric": "span_f1", "classes": TAGS} | keys
    steps = {"tokenizer": "tokenizer.json", "text": "tokens", "max_tokens": max_tokens}
    return job_for(folder, quality=quality, preprocess=steps)


SENTENCES = [
    (["anna", "lee", "is", "in", "rome"], ["B-PER", "I-PER", "O", "O", "B-LOC"]),
    (["new", "york"], ["B-LOC", "I-LOC"]),
    (["is", "anna"], ["O", "B-PER"]),
]
# Only a word's first token counts: the second of "anna" is wrong, and so is the end of New York.
BY_TOKEN = [np.eye(5)[tags] for tags in ([0, 1, 3, 2, 0, 0, 3], [0, 3, 0], [0, 0, 1, 0])]
SAID = [SENTENCES[0][1], ["B-LOC", "O"], SENTENCES[2][1]]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("d.jsonl", lambda words, tags: (words, tags)),
        ("d.jsonl", lambda words, tags: (words, list(map(TAGS.index, tags)))),
        ("d.jsonl", lambda words, tags: (words, [tag.lower() for tag in tags])),
        ("d.csv", lambda words, tags: (words, tags)),
        ("d.csv", lambda words, tags: (np.array(words), np.array(list(map(TAGS.index, tags))))),
        ("d.csv", lambda words, tags: (" ".join(words), " ".join(tags))),
    ],
)
def test_words_and_tags_are_aligned_to_the_tokens(tmp_path, name, written):
    job = tagger_job(tmp_path, [written(*each) for each in SENTENCES], name)
    assert score_of(job, BY_TOKEN).score == pytest.approx(f1_score([t for _, t in SENTENCES], SAID))


def test_words_that_are_cut_off_count_as_missed(tmp_path):
    job = tagger_job(tmp_path, SENTENCES, max_tokens=5)
    said = [[*SAID[0][:4], "O"], *SAID[1:]]
    found = score_of(job, [row[:5] for row in BY_TOKEN])
    assert found.score == pytest.approx(f1_score([tags for _, tags in SENTENCES], said))


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (
            [*SENTENCES[:2], (["is", "anna"], ["O"])],
            {},
            "line 3 of d.jsonl: it has 2 words and 1 tag",
        ),
        (
            [*SENTENCES[:2], (["is", "anna"], ["O", "B-ORG"])],
            {},
            "'B-ORG' is not a tag of the model",
        ),
        (SENTENCES, {"classes": []}, "nothing names the model's tags"),
        (SENTENCES, {"classes": [*TAGS, "B-ORG"]}, "there are 6 tags"),
        (SENTENCES, {"metric": "accuracy"}, "set quality.metric to span_f1"),
    ],
)
def test_tags_that_do_not_fit_are_refused(tmp_path, rows, keys, message):
    with pytest.raises(BadInput, match=message):
        score_of(tagger_job(tmp_path, rows, **keys), BY_TOKEN)


def test_tags_that_are_numbered_in_another_order_are_refused():
    tags = RANDOM.choice([0, 0, 0, 1, 3], (100, 8))
    labels = as_objects(np.array([0, 1, 2, 4, 3])[tags] % 4 + (tags == 3) * 2)
    with pytest.raises(BadInput, match="where they say 'I-PER', it answers 'B-LOC'"):
        judge_of("span_f1", np.eye(5)[tags], labels, classes=TAGS)


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ('["a b", "c"]', ["a b", "c"]),
        ("['a', \"it's\", ',']", ["a", "it's", ","]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[1 2]", ["1", "2"]),
        ("[ see below ]", ["[", "see", "below", "]"]),
        ("", []),
    ],
)
def test_a_cell_that_holds_a_list(cell, items):
    assert listed(cell) == items


def coco_case(folder, images=40):
    """Write images and their annotations. Return the file, and a detector's boxes in pixels."""
    random, categories = np.random.default_rng(1), [1, 3, 7]
    (folder / "images").mkdir()
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": n, "name": f"kind {n}"} for n in categories]
    found = []
    for number in range(images):
        size, name = (
            (int(random.integers(60, 99)), int(random.integers(60, 99))),
            f"{number:02}.png",
        )
        Image.new("RGB", size, (number, 0, 0)).save(folder / "images" / name)
        document["images"].append(
            {"id": 100 + number, "file_name": name, "width": size[0], "height": size[1]}
        )
        boxes = [[*random.uniform(0, 30, 2), 20, 20, random.random(), 0] for _ in range(number % 2)]
        for _ in range(number % 5):
            box, kind = [*random.uniform(0, 30, 2), *random.uniform(10, 30, 2)], random.integers(3)
            about = {"id": len(document["annotations"]) + 1, "image_id": 100 + number, "area": 1}
            about |= {"category_id": categories[kind], "iscrowd": int(random.random() < 0.1)}
            document["annotations"].append(about | {"bbox": box})
            boxes.append([*(box + random.normal(0, 1.2, 4)), random.random(), kind])
        found.append(np.array(boxes).reshape(-1, 6))
    (folder / "coco.json").write_text(json.dumps(document))
    results = [
        {
            "image_id": 100 + n,
            "bbox": box[:4],
            "score": box[4],
            "category_id": categories[int(box[5])],
        }
        for n, boxes in enumerate(found)
        for box in boxes.tolist()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder / "coco.json")
        judged = COCOeval(truth, truth.loadRes(results), "bbox")
        judged.evaluate(), judged.accumulate(), judged.summarize()
    sizes = [np.array([image["width"], image["height"]] * 2) for image in document["images"]]
    return found, sizes, judged.stats[0]


def corners(box):
    return np.hstack([box[:, :2], box[:, :2] + box[:, 2:4]])


def packed(box, size):
    return {"y": np.hstack([corners(box) / size * [32, 16, 32, 16], box[:, 4:]])}


def padded(box, size):
    full = np.vstack([box, np.full((8 - len(box), 6), 9)])
    yxyx, ids = corners(full)[:, [1, 0, 3, 2]], np.array([1, 3, 7, 1] * 3)[full[:, 5].astype(int)]
    return {"b": yxyx, "s": np.minimum(full[:, 4], 1), "c": ids, "n": np.array([len(box)])}


def as_detr(box, size):
    logits = np.full((len(box) + 9, 4), -50.0)
    logits[:, 3] = 0
    logits[range(len(box)), box[:, 5].astype(int)] = np.log(box[:, 4] / (1 - box[:, 4]))
    centred = np.hstack([box[:, :2] + box[:, 2:4] / 2, box[:, 2:4]]) / size
    return {"b": np.vstack([centred, np.full((9, 4), 5)]), "s": logits}


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        (packed, {}),
        (packed, {"classes": ["Kind 1", "kind_3", "kind 7"]}),
        (
            padded,
            {
                "detection": {
                    "boxes": "b",
                    "scores": "s",
                    "classes": "c",
                    "count": "n",
                    "format": "yxyx",
                    "units": "image",
                }
            },
        ),
        (
            as_detr,
            {"detection": {"boxes": "b", "scores": "s", "format": "cxcywh", "units": "share"}},
        ),
    ],
)
def test_map_equals_that_of_pycocotools(tmp_path, layout, keys):
    found, sizes, expected = coco_case(tmp_path)
    rows = list(map(layout, found, sizes))
    declared(tmp_path, {"image": ("FP32", [3, 16, 32])}, dict.fromkeys(rows[0], ("FP32", [-1, -1])))
    job = job_for(tmp_path, quality={"data": "images", "annotations": "coco.json"} | keys)
    baseline = score_of(job, {name: [row[name] for row in rows] for name in rows[0]})
    assert (baseline.metric, baseline.score) == ("map", pytest.approx(expected)) and expected > 0.3


def test_boxes_in_the_wrong_format_and_images_that_are_not_listed_are_refused(tmp_path):
    found, sizes, _ = coco_case(tmp_path)
    declared(tmp_path, {"image": ("FP32", [3, 16, 32])}, {"y": ("FP32", [-1, 6])})
    keys = {"data": "images", "annotations": "coco.json", "detection": {"units": "share"}}
    with pytest.raises(BadInput, match="read as xyxy in share units, its first box is"):
        score_of(job_for(tmp_path, quality=keys), [row["y"] for row in map(packed, found, sizes)])
    Image.new("RGB", (9, 9)).save(tmp_path / "images" / "new.png")
    with pytest.raises(BadInput, match=r"it lists no images as 'new\.png'"):
        job_for(tmp_path, quality=keys)


def test_without_labels_boxes_are_matched_to_the_baselines():
    def box(x, score=0.9, kind=1):
        return [x, 0, x + 10, 10, score, kind]

    baseline = [[box(0), box(50)], [box(0, 0.26)], [], [box(0)], [box(0)], [box(0)]]
    ours = [
        [box(51), box(1)],
        [box(0, 0.24)],
        [box(0, 0.1)],
        [box(0), box(70)],
        [box(8)],
        [box(0, kind=2)],
    ]
    sides = ([np.array(row, float).reshape(-1, 6) for row in side] for side in (ours, baseline))
    assert assessed("matched_boxes", *sides).score == pytest.approx(2 * 4 / (6 + 7))


OWN = """
import numpy as np

def two(outputs, labels, baseline=0.5):
    right = np.mean(outputs.argmax(axis=1) == labels) * (baseline == 0.5)
    outputs[:] = 0
    return right

def ragged(outputs, labels, columns, all_outputs):
    assert sorted(columns) == ["ids", "label", "weight", "x"] and columns["x"].shape[1:] == (1,)
    hits = [np.array_equal(a, b) for a, b in zip(all_outputs["found"], labels)]
    return np.average(hits, weights=columns["weight"] * (columns["x"][:, 0] >= 0))

def by_name(all_outputs, baseline):
    return np.mean([len(a) == len(b) for a, b in zip(all_outputs["found"], baseline["found"])])

def confidence(outputs, labels):
    return outputs.max(axis=1).mean()

def odd(outputs, labels, weights):
    return 1
"""


def test_a_function_of_two_arguments(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    labels = np.arange(200) % 4
    outputs = np.eye(4)[np.where(np.arange(200) < 20, (labels + 1) % 4, labels)]
    assert scored("own.py:two", outputs, labels, folder=tmp_path) == 0.9
    assert [path.name for path in tmp_path.iterdir()] == ["own.py"]
    assert (
        "ignores the labels"
        in judge_of("own.py:confidence", outputs, labels, folder=tmp_path).notes[0]
    )
    with pytest.raises(BadInput, match=r"no better than a constant.*\n.*higher_is_better"):
        judge_of("own.py:two", outputs, labels, folder=tmp_path, higher_is_better=False)
    for name, words in (
        ("own.py:x", "no function 'x'"),
        ("no.py:x", "file"),
        ("own.py:odd", "'weights'"),
    ):
        with pytest.raises(BadInput, match=words):
            judge_of(name, outputs, labels, folder=tmp_path)


@pytest.mark.parametrize(("name", "expected"), [("ragged", 1 - 1 / 820), ("by_name", 1)])
def test_a_function_may_ask_for_every_column_and_output(tmp_path, name, expected):
    (tmp_path / "own.py").write_text(OWN)
    declared(tmp_path, {"x": ("FP32", [1])}, {"y": ("FP32", [1]), "found": ("INT64", [-1])})
    lists = [list(range(n, n + 1 + n % 3)) for n in range(40)]
    rows = ({"x": n, "label": own, "weight": n + 1, "ids": {"a": n}} for n, own in enumerate(lists))
    keys = {"data": write_rows(tmp_path / "d.jsonl", rows), "labels": "label"}
    job = job_for(tmp_path, quality=keys | {"metric": f"own.py:{name}"})
    outputs = {"y": np.zeros((40, 1)), "found": [np.array([9]), *map(np.array, lists[1:])]}
    assert score_of(job, outputs).score == pytest.approx(expected)


def test_a_function_is_given_all_the_rows_unless_the_study_says_which_belong_together(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    outputs, rows = np.eye(2)[np.arange(6000) % 2], rows_of(6000, groups=np.arange(6000) // 3)

    def first_rows(metric, **keys):
        keys |= {"folder": tmp_path, "min_rows": None}
        return judge_of(metric, outputs, np.arange(6000) % 2, **keys).first_rows

    assert (first_rows("accuracy"), first_rows("own.py:two")) == (5000, 6000)
    assert first_rows("own.py:two", rows=rows, group_by="query") == 5001
