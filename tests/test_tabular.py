"""Models of XGBoost, LightGBM and scikit-learn, and the tables that they are judged on."""

import json
import pickle
import subprocess
from unittest import mock

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing, svm
from sklearn.metrics import roc_auc_score

from autotune.converters import worker
from autotune.errors import BadInput
from tests.models import write_study
from tests.servers import job_for, running_triton
from tests.test_graphs import product

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(400, 3)) * [1, 50, 0.01], columns=["age", "net pay", "z"])
CHURNED = (TABLE.age + TABLE["net pay"] / 50 + RANDOM.normal(0, 0.7, 400) > 0).astype(int)
GAPS = TABLE.mask(RANDOM.random(TABLE.shape) < 0.1)
PLANS = pd.Categorical(np.where(CHURNED, "gold", RANDOM.choice(["basic", "gold", "free"], 400)))
WITH_PLAN = GAPS.assign(plan=PLANS)
LACKING_PLANS = GAPS.assign(plan=pd.Series(PLANS, dtype=object).mask(TABLE.age > 1))
FEW = {"n_estimators": 12, "n_jobs": 1}


@pytest.fixture(autouse=True)
def converting_here(tmp_path, monkeypatch):
    """Spares each conversion the imports of a new process."""

    def run(command, **_):
        worker.main(type(tmp_path)(command[-1]))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / ".autotune"))
    monkeypatch.setattr("autotune.converters.cache.subprocess", mock.Mock(run=run))


def write_rows(folder, table, labels=CHURNED):
    shuffled = table[table.columns[::-1]].assign(customer=[f"c{n}" for n in range(len(table))])
    shuffled.assign(target=labels).to_csv(folder / "rows.csv", index=False)


def by_columns(*filling):
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    steps = (
        (numbers, ["age", "net pay"]),
        (
            pipeline.make_pipeline(*filling, preprocessing.OneHotEncoder(handle_unknown="ignore")),
            ["plan"],
        ),
    )
    return pipeline.make_pipeline(
        compose.make_column_transformer(*steps), linear_model.LogisticRegression()
    )


def scaled(last):
    return pipeline.make_pipeline(preprocessing.StandardScaler(), last)


def saved(model, path):
    if path.suffix == ".skops":
        skops.io.dump(model, path)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(model))
    else:
        getattr(model, "booster_", model).save_model(path)


THREE = CHURNED + (TABLE.z > 0.005)
NAMES = np.array(["stays", "leaves"])[CHURNED]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "model", "table", "labels", "metric"),
    [
        ("m.ubj", xgboost.XGBClassifier(**FEW), GAPS, THREE, "accuracy"),
        ("m.json", xgboost.XGBRegressor(**FEW), GAPS, TABLE.age * 3 + 40, "rmse"),
        (
            "m.json",
            xgboost.XGBClassifier(**FEW, enable_categorical=True),
            WITH_PLAN,
            CHURNED,
            "roc_auc",
        ),
        ("m.txt", lightgbm.LGBMClassifier(**FEW, verbose=-1), WITH_PLAN, CHURNED, "roc_auc"),
        ("m.model", lightgbm.LGBMRegressor(**FEW, verbose=-1), GAPS, TABLE.age, "rmse"),
        ("m.pkl", lightgbm.LGBMClassifier(**FEW, verbose=-1), GAPS, NAMES, "roc_auc"),
        ("m.json", xgboost.XGBClassifier(**FEW), TABLE.assign(z=CHURNED > 0), CHURNED, "roc_auc"),
        ("m.skops", by_columns(), LACKING_PLANS, CHURNED, "roc_auc"),
        (
            "m.skops",
            by_columns(impute.SimpleImputer(strategy="most_frequent")),
            LACKING_PLANS,
            NAMES,
            "roc_auc",
        ),
        ("m.skops", scaled(xgboost.XGBClassifier(**FEW)), GAPS.round(), CHURNED, "roc_auc"),
        ("m.skops", scaled(lightgbm.LGBMRegressor(**FEW, verbose=-1)), GAPS, TABLE.age, "rmse"),
        ("m.skops", scaled(svm.LinearSVC()), TABLE, CHURNED, "accuracy"),
        ("m.skops", linear_model.RidgeClassifier(), TABLE, CHURNED, "accuracy"),
        ("m.skops", ensemble.RandomForestClassifier(**FEW), TABLE, NAMES, "roc_auc"),
        ("m.skops", by_columns(), WITH_PLAN.astype({"plan": object}), 2 * CHURNED - 1, "roc_auc"),
    ],
)
def test_a_model_answers_a_real_table_as_its_library_does(
    tmp_path, file, model, table, labels, metric
):
    saved(model.fit(table, labels), tmp_path / file)
    write_rows(tmp_path, table, labels)
    job = job_for(tmp_path, file, quality={"data": "rows.csv"}, allow_pickle=file == "m.pkl")
    rows, output = job.data.evaluation, job.judge.evaluation.output
    assert (job.judge.metric.name, job.study.quality.labels) == (metric, "target")
    assert [variant.label for variant in job.space.variants] == ["onnxruntime fp32"]
    session = onnxruntime.InferenceSession(job.model.files["1/model.onnx"])
    ours = []
    for request in map(rows.request, range(len(rows))):
        feed = {n: a.astype(str) if a.dtype == object else a for n, a in request.items()}
        ours.append(session.run([output], feed)[0].ravel())
    theirs = getattr(model, "predict_proba", model.predict)(table.iloc[rows.positions])
    assert np.allclose(ours, theirs.reshape(len(rows), -1), atol=1e-4)
    if metric != "rmse":
        assert (model.classes_[rows.labels] == np.asarray(labels)[rows.positions]).all()


@pytest.mark.slow
def test_an_xgboost_file_is_tuned_and_its_auc_is_scikit_learns(cli, tmp_path):
    model = xgboost.XGBClassifier(**FEW).fit(GAPS, CHURNED)
    model.save_model(tmp_path / "churn.json")
    write_rows(tmp_path, GAPS)
    keys = {"target": {"p50_ms": 200}, "budget": {"minutes": 0.05, "trials": 1}}
    write_study(tmp_path / "s.yaml", model="churn.json", quality={"data": "rows.csv"}, **keys)
    run = cli.json("run", "s.yaml")
    right = roc_auc_score(CHURNED, model.predict_proba(GAPS)[:, 1])
    assert run["baseline"]["quality"]["score"] == pytest.approx(right, abs=1e-9)
    assert any(f"{GAPS.isna().sum().sum()} empty cell(s)" in words for words in run["warnings"])
    assert "put the features in order" in cli("export", "s", "models").stdout
    client = tmp_path / "models/churn/autotune-client"
    assert json.loads((client / "preprocess.json").read_text())["columns"] == list(GAPS.columns)
    with running_triton(tmp_path / "models") as triton:
        answer = json.loads(subprocess.check_output([client / "curl.sh", triton.url]))
    assert [output["name"] for output in answer["outputs"]] == ["label", "probabilities"]
    kept = list((tmp_path / ".autotune/converted").iterdir())
    (tmp_path / ".autotune/converted/unused").mkdir()
    cli("prune")
    assert list((tmp_path / ".autotune/converted").iterdir()) == kept


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("name", ["m.joblib", "m.model"])
def test_nothing_is_unpickled_unless_the_study_says_so(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(Planted(str(tmp_path / "ran"))))
    with pytest.raises(BadInput, match=r"is a pickle[\s\S]*'allow_pickle: true'"):
        job_for(tmp_path, name)
    assert not (tmp_path / "ran").exists()


def test_skops_imports_nothing_strange_unasked(tmp_path):
    step = preprocessing.FunctionTransformer(subprocess.getoutput)
    skops.io.dump(step, tmp_path / "m.skops")
    with pytest.raises(BadInput, match=r"subprocess\.getoutput"):
        job_for(tmp_path, "m.skops")


def test_a_gap_is_refused_where_the_original_takes_none(tmp_path):
    saved(linear_model.LogisticRegression().fit(TABLE, CHURNED), tmp_path / "m.skops")
    write_rows(tmp_path, GAPS)
    with pytest.raises(BadInput, match=r"rows\.csv:\d+: in the column .* takes no missing values"):
        job_for(tmp_path, "m.skops", quality={"data": "rows.csv"})
    write_rows(tmp_path, TABLE.drop(columns="z"))
    with pytest.raises(BadInput, match="no column 'z', which the model was trained on"):
        job_for(tmp_path, "m.skops", quality={"data": "rows.csv"})


@pytest.mark.parametrize("labels", [np.array(["No", "Yes"])[CHURNED], CHURNED + 1])
def test_a_booster_knows_no_names_for_its_classes(tmp_path, labels):
    saved(lightgbm.LGBMClassifier(**FEW, verbose=-1).fit(GAPS, labels), tmp_path / "m.txt")
    write_rows(tmp_path, GAPS, labels)
    assert "labels.txt" not in job_for(tmp_path, "m.txt", quality={"data": "rows.csv"}).model.files
    job = job_for(
        tmp_path, "m.txt", quality={"data": "rows.csv", "classes": np.unique(labels).tolist()}
    )
    assert job.model.files["labels.txt"].read_bytes() == job.client_files()["labels.txt"]
    assert (job.data.evaluation.labels == np.asarray(CHURNED)[job.data.evaluation.positions]).all()


def test_splits_that_32_bits_cannot_hold_are_refused(tmp_path):
    times = TABLE.assign(age=1.8e9 + 50 * TABLE.age)
    saved(lightgbm.LGBMClassifier(**FEW, verbose=-1).fit(times, CHURNED), tmp_path / "m.txt")
    with pytest.raises(BadInput, match="32 bits"):
        job_for(tmp_path, "m.txt")


def test_columns_choose_and_order_the_features(tmp_path):
    product(tmp_path / "m.onnx")
    names = list("hgfedcba")
    (tmp_path / "r.csv").write_text("key,note,a,b,c,d,e,f,g,h\n7,hi,1,2,3,4,5,,NA,8\n")

    def sent(columns):
        return job_for(
            tmp_path, "m.onnx", workload={"inputs": "r.csv"}, preprocess={"columns": columns}
        )

    job = sent(names)
    assert np.array_equal(
        job.data.workload.request(0)["x"], [[8, np.nan, np.nan, 5, 4, 3, 2, 1]], True
    )
    assert any("2 empty cell(s) are sent as NaN" in note.words for note in job.notes)
    faults = {
        "list them in order in preprocess.columns": [],
        "lists 7, and 'x' takes 8": names[1:],
        "no column 'hh'.*\n.*did you mean 'h'": ["hh", *names[1:]],
        "in the column 'note', 'hi' is not a number": ["note", *names[1:]],
        "'a' is among the columns twice": ["a", *names[1:]],
    }
    for words, columns in faults.items():
        with pytest.raises(BadInput, match=words):
            sent(columns)
