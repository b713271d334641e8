"""Any config of a model's default space is legal, and changes only the fields that it tunes."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.data.generated import generate_rows
from autotune.data.rows import Rows
from autotune.data.sets import DataSets
from autotune.errors import BadInput
from autotune.kinds.defaults import default_search_space
from autotune.kinds.placing import PlacedModel
from autotune.kinds.space import fit_space
from autotune.model import pbtxt
from autotune.model.source import Model
from autotune.records import MAIN
from autotune.search.joint import JointSpace
from autotune.study.site import Gpu, Site
from autotune.variants.opening import named_backend
from autotune.variants.placement import as_given
from autotune.variants.rendering import render
from tests import records
from tests.conftest import SHARED_DATA

PUBLIC = sorted((SHARED_DATA / "triton-configs").glob("*.pbtxt"))
needs_public = pytest.mark.skipif(not PUBLIC, reason="the public configs are not beside the clone")


def configs_of(config):
    """On a server that has its backend, and a GPU."""
    model = Model("m", Path(), None, 1, config, {})
    site, study = Site(8, backends=frozenset({model.backend}), gpu=Gpu()), records.study()
    subject = PlacedModel(model, baseline := as_given(model, site))
    rows = generate_rows(model.inputs, 0) if model.inputs else Rows.of("", {"x": np.ones((1, 1))})
    asked = default_search_space(baseline, study, site.cores, False)
    file, data = SimpleNamespace(study=study), DataSets(rows, None, None, ())
    space, _ = fit_space(file, asked, subject, [baseline.variant], [], site, data)
    joint, most = JointSpace(space), (8, 3, 3, 1)
    grids = (joint.grid(joint.first(), MAIN, variant.label, most) for variant in space.variants)
    return [baseline, *dict.fromkeys(joint.config(params) for grid in grids for params in grid)]


def untuned(config):
    config = pbtxt.copy(config)
    config.max_batch_size = 0
    for group in config.instance_group:
        for name in ("count", "kind"):
            group.ClearField(name)
    groups = {str(group) for group in config.instance_group} - {""}
    config.ClearField("instance_group")
    for warmup in config.model_warmup:
        warmup.batch_size = 0
    batcher = pbtxt.delayed(config)
    batcher.max_queue_delay_microseconds = 0
    if hasattr(batcher, "preferred_batch_size"):
        batcher.ClearField("preferred_batch_size")
    config.optimization.cuda.graphs = False
    return config, groups


def check(original, config):
    written = pbtxt.parse(render(original, config))
    size, scheduler = written.max_batch_size, original.WhichOneof("scheduling_choice")
    assert (size > 0) == (original.max_batch_size > 0)
    assert written.WhichOneof("scheduling_choice") in {scheduler, scheduler or "dynamic_batching"}
    if scheduler == "ensemble_scheduling":
        assert written == original
        return
    assert size or written.HasField("dynamic_batching") == original.HasField("dynamic_batching")
    assert all(1 <= n <= size for n in getattr(pbtxt.delayed(written), "preferred_batch_size", ()))
    assert all(warmup.batch_size <= max(1, size) for warmup in written.model_warmup)
    assert pbtxt.instance_count(written, config.on_gpu) == config.instance_count
    assert pbtxt.delayed(written).max_queue_delay_microseconds == config.queue_delay_us
    assert untuned(written) == untuned(original)


@needs_public
@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.stem)
def test_public_configs(path):
    if path.name.startswith("39"):
        with pytest.raises(BadInput, match=r"pbtxt:17: this is a template"):
            pbtxt.read(path)
        return
    original = pbtxt.read(path)
    original.backend = named_backend(original)
    configs = configs_of(original)
    assert len(configs) > 1
    for config in configs:
        check(original, config)


SCHEDULERS = [
    "",
    "dynamic_batching {{ preferred_batch_size: [{size}] preserve_ordering: true }}",
    "dynamic_batching {{ priority_levels: 2 default_priority_level: 1 }}",
    "sequence_batching {{ max_sequence_idle_microseconds: 7 }}",
    "sequence_batching {{ oldest {{ max_candidate_sequences: 9 preferred_batch_size: {size} }} }}",
]
GROUPS = ["", "{ count: 3 }", "{ kind: KIND_MODEL }", "{ count: 2 kind: KIND_GPU gpus: [1] }"]


@given(
    st.sampled_from(["python", "tensorrt", "openvino", "fil"]),
    st.integers(1, 300),
    st.sampled_from(SCHEDULERS),
    st.sampled_from(GROUPS),
    st.dictionaries(st.text(min_size=1), st.text(), max_size=3),
    st.data(),
)
def test_generated_configs(backend, size, scheduler, group, parameters, data):
    original = pbtxt.parse(
        f'backend: "{backend}" max_batch_size: {size} {scheduler.format(size=size)} '
        f"instance_group [{group}] model_warmup {{ batch_size: {size} }} "
        'input { name: "x" data_type: TYPE_FP32 dims: [2] } response_cache { enable: true }'
    )
    for key, value in parameters.items():
        original.parameters[key].string_value = value
    check(original, data.draw(st.sampled_from(configs_of(original))))
