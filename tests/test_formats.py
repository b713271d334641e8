"""Each format gives the same rows, however a program or a spreadsheet has written it."""

import base64
import csv
import io
import json
import tracemalloc

import numpy as np
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers

from autotune.data.kept import Kept
from autotune.data.preprocess import Preprocess
from autotune.data.reading import read_rows
from autotune.data.text import open_text
from autotune.errors import BadInput
from autotune.model.signature import Tensor
from autotune.quality.outputs import Answers
from autotune.quality.setup import settle
from autotune.study.spec import PreprocessSpec
from tests.models import known_model
from tests.servers import bench_for, job_for

X, TEXT = Tensor("x", "FP32", (1, 2)), Tensor("text", "BYTES", (1, 1))
VALUES, LABELS = [[1.5, -2], [0.25, 1000], [3, 4]], [0, 1, 0]
ROWS = [{"x": x, "label": label} for x, label in zip(VALUES, LABELS, strict=True)]
CLEAN = "x_0,x_1,label\n1.5,-2,0\n0.25,1e3,1\n3,4,0\n"


def read(path, content=None, inputs=(X,), labels="label", **preprocess):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    steps = Preprocess(PreprocessSpec(**preprocess), path.parent, str)
    return read_rows(path, inputs, "quality.data", Kept(labels and (labels, "labels")), steps)


def values(rows, name="x"):
    return [rows.request(row)[name][0].tolist() for row in range(len(rows))]


def b64(row):
    return base64.b64encode(np.float32(row).tobytes()).decode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", CLEAN),
        ("d.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("d.csv", CLEAN.encode("utf-16")),
        ("d.csv", CLEAN.replace(",", ";").replace(".", ",")),
        ("d.CSV", CLEAN.replace("x_0,x_1,label", " X_0 , X_1 ,Label ")),
        ("d.csv", "Export of Monday, page 1\n,,\n" + CLEAN.replace("0\n", "0\n\n,,\n")),
        ("d.csv", "sep=;\n" + CLEAN.replace(",", ";")),
        ("d.csv", CLEAN.replace("x_0,x_1", "width,height")),
        ("d.csv", ',x,label\n0,"[1.5, -2]",0\n1,[0.25 1000],1\n2,3 4,0\n'),
        ("d.tsv", CLEAN.replace(",", "\t")),
        ("d.csv", "id,a,b,label\n7,1.5,-2,0\n8,0.25,1e3,1\n9,3,4,0\n"),
        ("d.jsonl", "\ufeff" + "\r\n\n".join(map(json.dumps, ROWS))),
        ("d.json", json.dumps(ROWS)),
        (
            "d.json",
            json.dumps({"data": [r | {"x": {"content": r["x"], "shape": [2]}} for r in ROWS]}),
        ),
        ("d.json", json.dumps({"data": [r | {"x": {"b64": b64(r["x"])}} for r in ROWS]})),
    ],
)
def test_text_formats(tmp_path, name, content):
    rows = read(tmp_path / name, content)
    assert (values(rows), rows.labels.tolist()) == (VALUES, LABELS)
    assert rows.hash == read(tmp_path / "clean.csv", CLEAN).hash


def test_binary_formats(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "d.parquet")
    np.save(tmp_path / "d.npy", np.asfortranarray(VALUES))
    np.save(tmp_path / "label.npy", LABELS)
    np.savez_compressed(tmp_path / "d.npz", X=VALUES, label=LABELS, names=np.array([{}], object))
    for name in ("d.parquet", "d.npy", "d.npz"):
        rows = read(tmp_path / name)
        assert (values(rows), rows.labels.tolist()) == (VALUES, LABELS)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("d.csv", CLEAN + "1,2\n", r"d\.csv:5: this row has 2 cells"),
        ("d.csv", "x,label\n1 2,0\n,1\n", r"d\.csv:3, 'x': an empty cell is not a number"),
        ("d.csv", CLEAN + "1,2,\n", r"d\.csv:5, 'label': it has no value"),
        (
            "d.csv",
            CLEAN + '"1,234",2,0\n',
            r"d\.csv:5: in the column 'x_0', '1,234' is not a number",
        ),
        ("d.csv", CLEAN + '"1,2,0\n', r"d\.csv:5: this is not CSV"),
        ("d.csv", "a;b;label\n1,5;2;0\n1.234;2;0\n", r"d\.csv:3: the mark in 1\.234"),
        ("d.tsv", "a\tb\tlabel\n1,234\t2\t0\n", r"d\.tsv:2: the mark in 1,234"),
        ("d.csv", "1,2,3\n4,5,6\n", r"d\.csv:1: this file has no header"),
        ("d.csv", "x_0,x_2,label\n1,2,0\n", "have a gap"),
        ("d.csv", "x,x,label\n1,2,0\n", "two columns are 'x'"),
        ("d.csv", "x_0,x_1,label\n", "has no rows"),
        ("d.jsonl", json.dumps(ROWS[0]) + '\n\n{"x": [1, 2', r"d\.jsonl:3: this is not JSON"),
        ("d.jsonl", json.dumps(ROWS[0]) + '\n{"label": 1}', r"d\.jsonl:2, 'x': it has no value"),
        ("d.jsonl", '{"x": [1, 2], "x": [3, 4], "label": 1}', "a key twice"),
        ("d.json", '{"data": [{"x": {"content": [1], "shape": [2]}}]}', "row 0: a tensor"),
        ("d.parquet", "PAR1", "not readable Parquet"),
        ("d.pkl", "", "cannot read"),
    ],
)
def test_no_row_is_dropped_or_guessed_at(tmp_path, name, content, words):
    with pytest.raises(BadInput, match=words):
        read(tmp_path / name, content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.text(st.sampled_from("ab é中\"',;\t\n1"), min_size=1).map("w{}".format),
        min_size=1,
        max_size=70,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_a_table(tmp_path, texts, delimiter, encoding):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("label", "text"), *enumerate(texts)])
    rows = read(tmp_path / "d.csv", table.getvalue().encode(encoding), [TEXT])
    assert values(rows, "text") == [[text.encode()] for text in texts]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["csv", "tsv", "jsonl", "json", "npy"]),
    st.integers(0, 60),
    st.binary(max_size=4),
)
def test_a_damaged_file_is_read_or_refused(tmp_path, suffix, at, noise):
    np.save(array := io.BytesIO(), VALUES)
    sound = {
        "jsonl": json.dumps(ROWS[0]).encode(),
        "json": json.dumps(ROWS).encode(),
        "npy": array.getvalue(),
    }
    content = sound.get(suffix, CLEAN.encode())
    try:
        rows = read(tmp_path / f"d.{suffix}", content[:at] + noise + content[at + 2 :], labels=None)
    except BadInput as error:
        assert error.fix
    else:
        assert rows.shapes("x") == [(1, 2)]


def test_tsv_text_may_begin_with_a_quotation_mark(tmp_path):
    rows = read(tmp_path / "d.tsv", 'text\tlabel\n"No" he said\t1\nfine\t0\n', [TEXT])
    assert values(rows, "text") == [[b'"No" he said'], [b"fine"]]


def test_no_row_is_taken_for_the_header_or_swallowed(tmp_path):
    rows = read(tmp_path / "d.csv", "0,1\n4,5\n7,nan\n8,9\n", labels=None)
    assert len(rows) == 3 and "'0,1' is taken as its header" in rows.notes[0]
    rows = read(tmp_path / "d.tsv", 'text\n"open, quote\n5 ft, 11"\n"say ""hi"""\n', [TEXT], None)
    assert values(rows, "text") == [[b'"open, quote'], [b'5 ft, 11"'], [b'say "hi"']]


def test_features_keep_their_order_when_later_objects_do_not(tmp_path):
    lines = '{"a": 1, "b": 2}\n' * 1024 + '{"b": 2, "a": 1}'
    assert values(read(tmp_path / "d.jsonl", lines, labels=None))[-1] == [1, 2]


def test_class_names_that_look_like_numbers(tmp_path):
    known_model(tmp_path / "m")
    (tmp_path / "d.csv").write_text("INPUT,label\n1 0 0 0,03\n0 0 0 1,00\n")
    quality = {"data": "d.csv", "labels": "label", "classes": ["03", "02", "01", "00"]}
    rows = job_for(tmp_path, quality=quality).data.evaluation
    assert [rows.request(row)["INPUT"].argmax() for row in range(2)] == list(rows.labels)


def test_lengths_keep_their_mix_and_an_optional_input_may_be_absent(tmp_path):
    inputs = [Tensor("ids", "INT64", (1, -1)), Tensor("scale", "FP32", (1, 1), optional=True)]
    lines = '{"ids": [1, 2]}\n{"ids": [9007199254740993], "scale": 2}\n{"ids": [4, 5]}'
    rows = read(tmp_path / "d.jsonl", lines, inputs, None)
    assert values(rows, "ids") == [[1, 2], [2**53 + 1], [4, 5]]
    assert (rows.shapes("ids"), list(rows.request(0)), rows.place(1)) == (
        [(1, 2), (1, 1)],
        ["ids"],
        "line 2 of d.jsonl",
    )


@pytest.mark.parametrize(("length", "ids"), [(-1, [[1, 2, 1], [2]]), (2, [[1, 2], [2, 3]])])
def test_a_tokenizer(tmp_path, length, ids):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "[PAD]": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(pad_id=3, length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    inputs = [Tensor(name, "INT64", (1, length)) for name in ("attention_mask", "input_ids")]
    rows = read(
        tmp_path / "d.csv", "query,label\na b a,x\nb,y\n", inputs, tokenizer="tokenizer.json"
    )
    assert values(rows, "input_ids") == ids
    assert values(rows, "attention_mask") == [[int(n != 3) for n in row] for row in ids]


def test_a_function_and_where_it_fails(tmp_path):
    (tmp_path / "f.py").write_text(
        "def make(row):\n    return [len(row['w']), 1 / len(row['w'])]\n"
    )
    assert values(read(tmp_path / "d.csv", "w,label\nab,0\n", function="f.py:make")) == [[2, 0.5]]
    with pytest.raises(BadInput, match=r"d\.csv:3: f\.py:make fails on it: ZeroDivision"):
        read(tmp_path / "d.csv", "w,label\nab,0\n,1\n", function="f.py:make")


def test_a_folder_of_images_by_class(tmp_path):
    for name in ("red", "blue"):
        (tmp_path / "d" / name).mkdir(parents=True)
        Image.new("RGB", (30, 20), name).save(tmp_path / "d" / name / "1.png")
    (tmp_path / "d" / ".DS_Store").touch()
    rows = read(
        tmp_path / "d", inputs=[Tensor("x", "FP32", (1, 3, 4, 5))], image_mean=0.5, image_std=0.25
    )
    assert rows.labels.tolist() == ["blue", "red"] and "1 hidden" in rows.notes[0]
    assert rows.request(1)["x"][0, :, 2, 2].tolist() == [2, -2, -2]
    rows = read(tmp_path / "d", inputs=[Tensor("x", "UINT8", (1, -1, -1, 3))])
    assert (rows.shapes("x"), rows.request(0)["x"][0, 0, 0].tolist()) == (
        [(1, 20, 30, 3)],
        [0, 0, 255],
    )
    Image.new("I;16", (4, 4), 300).save(tmp_path / "d" / "red" / "2.png")
    with pytest.raises(BadInput, match="more than 8 bits"):
        read(tmp_path / "d", inputs=[Tensor("x", "FP32", (1, 1, 4, 4))])
    (tmp_path / "d" / "red" / "2.png").write_bytes(b"odd\0\0")
    assert values(read(tmp_path / "d", inputs=[TEXT]), "text")[2] == [b"odd\0\0"]
    with pytest.raises(BadInput, match=r"d/red/2\.png, 'x': it is not a readable image"):
        read(tmp_path / "d", inputs=[Tensor("x", "FP32", (1, 3, 4, 5))])


def test_rows_are_not_held_in_memory(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((200_000, 256), np.float32))  # 200 MB
    tracemalloc.start()
    try:
        rows = read(tmp_path / "d.npz", inputs=[Tensor("x", "FP32", (1, 256))], labels=None)
        assert rows.shuffled(0).request(199_999)["x"].shape == (1, 256)
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def named_table(folder):
    """The model echoes its input, so a row's class is where its 1 is."""
    names = ["north", "east", "south", "west"]
    lines = [
        f"{np.eye(4)[n % 4] * (n + 1)};{names[n % 4]};{'fr' if n < 8 else 'en'}" for n in range(200)
    ]
    (folder / "d.csv").write_text("INPUT;label;language\n" + "\n".join(lines))
    return names, {"data": "d.csv", "labels": "label"}


def test_label_names_find_their_classes(tmp_path):
    known_model(tmp_path / "m")
    names, quality = named_table(tmp_path)

    def right(**keys):
        rows = (job := job_for(tmp_path, quality=quality | keys)).data.evaluation
        found = [rows.request(row)["INPUT"].argmax() for row in range(len(rows))]
        return np.mean(found == rows.labels), any(
            "sorted order" in note.words for note in job.notes
        )

    assert (right(), right(classes=names)) == ((0.5, True), (1, False))
    with pytest.raises(BadInput, match=r"'west' is 0 times.*\n.*did you mean 'wset'"):
        right(classes=[*names[:3], "wset"])
    (tmp_path / "m" / "labels.txt").write_text("\r\n".join(names))
    assert right(classes="m/labels.txt") == (1, False)
    config = tmp_path / "m" / "config.pbtxt"
    config.write_text(
        config.read_text().replace('"OUTPUT"', '"OUTPUT" label_filename: "labels.txt"')
    )
    assert right() == (1, False)


@pytest.mark.parametrize(("held", "verdict"), [(False, "pass"), (True, "fail")])
def test_the_worst_slice_can_be_held_to_the_bar(tmp_path, held, verdict):
    known_model(tmp_path / "m")
    names, quality = named_table(tmp_path)
    quality |= {"classes": names, "slice_by": "Language", "max_drop": 0.1, "hold_slices": held}
    job = job_for(tmp_path, quality=quality)
    rows = job.data.evaluation
    right = np.eye(4)[rows.labels]
    ours = np.where((rows.slices == "fr")[:, None], np.roll(right, 1, axis=1), right)
    ours, right = Answers({"OUTPUT": ours}), Answers({"OUTPUT": right})
    found = settle(job.judge, right).assess(ours, right)
    assert {name: (part.rows, part.score) for name, part in found.slices.items()} == {
        "en": (192, 1),
        "fr": (8, 0),
    }
    assert (found.score, found.verdict, found.deciding_slice) == (
        0.96,
        verdict,
        "fr" if held else None,
    )


@pytest.mark.slow
def test_a_table_is_scored_through_the_server(tmp_path):
    known_model(tmp_path / "m")
    names, quality = named_table(tmp_path)
    bench, baseline = bench_for(
        tmp_path, quality=quality | {"classes": names, "slice_by": "language"}
    )
    assert [part.score for part in bench.score(baseline).slices.values()] == [1, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_text_that_looks_like_another_encoding(tmp_path, encoding):
    text = "x,label\n\N{MINUS SIGN}2,1\n3,0\n"
    (tmp_path / "d.csv").write_text(text, encoding=encoding)
    with open_text(tmp_path / "d.csv") as file:
        assert file.read() == text
