import pytest

from autotune.errors import BadInput
from tests.models import write_study

pytestmark = pytest.mark.slow
SOURCE = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def test_a_model_from_the_hub(cli, tmp_path):
    from autotune.model.hub import fetch, repository_of

    try:
        fetch(repository_of(SOURCE, tmp_path, "model"))
    except BadInput as error:
        pytest.skip(f"the hub is out of reach: {error.cause}")
    write_study(tmp_path / "s.yaml", model=SOURCE, target={"p99_ms": 500})
    plan = cli.json("check", "s.yaml")
    model = plan["conditions"]["model"]
    assert (model["name"], model["source"], len(model["revision"])) == (
        "all-MiniLM-L6-v2",
        SOURCE,
        40,
    )
    assert {variant["precision"] for variant in plan["variants"]} == {"fp32"}
