"""What LLM presets turn into, and which of their configs are tried, with no server running."""

import json
import subprocess
import sys
from dataclasses import replace

import gguf
import pytest
import yaml

from autotune.errors import BadInput
from autotune.export.launcher import launchers
from autotune.kinds import prepare
from autotune.kinds.llm.memory import Room, Size, size_of
from autotune.kinds.llm.model import open_llm
from autotune.kinds.llm.space import default_config, fit_llm_space
from autotune.search.joint import JointSpace
from autotune.study.presets import preset_recipe
from autotune.study.reader import read_study
from autotune.study.recipe import Recipe
from autotune.study.site import Gpu, Site
from autotune.variants.launch import Launch, filled, launch_files

GB = 2**30
LLAMA_8B = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"hidden_size": 4096, "torch_dtype": "bfloat16"}


def study(folder, **space):
    keys = {"model": "org/m", "target": {"ttft_p50_ms": 200}, "search_space": space}
    (folder / "s.yaml").write_text(yaml.safe_dump(keys))
    return read_study(folder / "s.yaml")


def site(gpus, gb=24):
    gpu = Gpu(memory_mb=gb * 1024)
    return Site(8, gpu=gpu, other_gpus=(gpu,) * (gpus - 1))


def config(model, backend="vllm", precision=None, **settings):
    return default_config(backend, model, True).with_settings(settings, precision=precision)


def launch(recipe, tuned):
    files = launch_files(recipe, "org/m", "m", True, 8, tuned)
    return Launch.model_validate_json(files.pop("launch.json")), files


def checkpoint(folder, gb=15, **keys):
    (folder / "config.json").write_text(json.dumps(LLAMA_8B | keys))
    index = {"metadata": {"total_size": gb * GB}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return open_llm(".", folder, "model")


@pytest.fixture
def named(tmp_path):
    return open_llm("org/m", tmp_path, "model")


@pytest.mark.parametrize(
    ("preset", "words"),
    [
        ("vllm", "--data-parallel-size 2 --enable-expert-parallel --pipeline-parallel-size 3"),
        ("sglang", "--tp-size 4 --dp-size 2 --ep-size 4 --pp-size 3"),
    ],
)
def test_each_split_multiplies_the_gpus_and_experts_add_none(named, preset, words):
    splits = {"tensor_parallel": 4, "data_parallel": 2, "pipeline_parallel": 3}
    tuned = config(named, preset, expert_parallel=True, **splits).but(instance_count=2)
    found, _ = launch(preset_recipe(preset), tuned)
    assert words in " ".join(found.commands[0])
    assert (found.gpus, tuned.devices, tuned.schedulers) == (24, 48, 4)


def test_trtllm_passes_nothing_that_its_stable_release_lacks(named):
    tuned = config(named, kv_precision="fp8", prefix_caching=True, memory_share=0.8)
    found, files = launch(preset_recipe("trtllm"), tuned)
    assert found.commands[0][6:] == ("--extra_llm_api_options", "{folder}/options.yaml")
    assert yaml.safe_load(files["options.yaml"])["kv_cache_config"] == {
        "dtype": "fp8",
        "enable_block_reuse": True,
        "free_gpu_memory_fraction": 0.8,
    }


def test_sglang_gets_its_gpus_by_number_in_an_export_too(named):
    found, _ = launch(preset_recipe("sglang"), config(named, tensor_parallel=2))
    files = launchers(found.but(replicas=2))
    second = yaml.safe_load(files["compose.yaml"])["services"]["replica1"]
    assert second["environment"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert "{gpu_numbers}" not in files["serve.sh"]


def test_a_word_in_double_braces_stands_for_itself(named, tmp_path):
    words = ["{{messages}} {{port}} {port} {{model}}", '{"a": {"b": 1}}']
    knob = {"arguments": ["{{value}}"], "files": {"t": "{{role}} {value}"}}
    own = {"commands": [["echo", *words]], "knobs": {"context": knob}}
    found, files = launch(Recipe.model_validate(own), config(named, context=7))
    right = '{messages} {port} 8000 {model} {"a": {"b": 1}} {7}'
    assert " ".join(filled(word, {"port": 8000}) for word in found.commands[0][1:]) == right
    assert files == {"t": "{role} 7\n"}
    (tmp_path / "serve.sh").write_text(launchers(found)["serve.sh"])
    printed = subprocess.run(["bash", tmp_path / "serve.sh"], capture_output=True, text=True)
    assert printed.stdout == f"{right}\n"


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("MAX_NUM_TOKEN", 8192, False),
        ("MAX_NUM_TOKEN", "{value}", False),
        ("EOS_TOKEN", "</s>", False),
        ("USE_AUTH", 0, False),
        ("MAX_NUM_TOKEN", "hf_abc", True),
        ("API_KEY", 1234, True),
    ],
)
def test_a_count_or_a_switch_is_no_secret(tmp_path, name, value, is_secret):
    servers = {"x": {"environment": {name: value}}}
    if is_secret:
        with pytest.raises(BadInput, match="would be stored"):
            study(tmp_path, servers=servers)
    else:
        assert name in study(tmp_path, servers=servers).study.search_space.servers["x"].environment


def with_help(folder, flags, **space):
    knobs = {"max_batch_size": ["--slots={value}"], "context": ["--ctx", "{value}"]}
    knobs["precision"] = {"values": {"fp8": ["--quantize"], "fp16": []}}
    own = {"commands": [["true", "--port", "{port}"]], "help": [["echo", flags]], "knobs": knobs}
    return prepare(study(folder, servers={"x": own | {"devices": ["cpu"]}}, **space))


def test_flags_are_tried_against_the_servers_own_help(tmp_path):
    space = {"max_batch_size": [2, 4], "context": 4096, "precision": ["fp16", "fp8"]}
    job = with_help(tmp_path, "[--port P] -s,--slots N --ctx-size", **space)
    assert [str(each) for each in job.space.configs()] == [f"x fp16, {n} sequences" for n in (2, 4)]
    assert "does not list --ctx" in " ".join(map(str, job.notes))
    assert "does not list --quantize" in job.left_out[0].reason
    with pytest.raises(BadInput, match="does not list --port, which the preset passes"):
        with_help(tmp_path, "--portable")
    assert "not checked" in " ".join(map(str, with_help(tmp_path, "usage").notes))


def test_a_studys_own_commands_do_not_get_the_presets_help(tmp_path):
    file = study(tmp_path, servers={"vllm": {"commands": [[sys.executable]]}})
    assert preset_recipe("vllm").help and not file.study.search_space.servers["vllm"].help


@pytest.mark.parametrize("is_real", [False, True])
def test_speculation_needs_real_prompts_and_a_config_its_gpus(tmp_path, named, is_real):
    knobs = {"tensor_parallel": [1, 2, 8], "data_parallel": [1, 4], "instance_count": [1, 4]}
    file = study(tmp_path, backend="vllm", speculation=["none", "ngram"], **knobs)
    recipes = {"vllm": preset_recipe("vllm").model_copy(update={"help": ()})}
    models, asked = {config(named).variant: named}, file.study.search_space
    space, _, notes = fit_llm_space(file, asked, recipes, models, site(4), is_real)
    [choices] = space.by_variant.values()
    assert ("speculation" in choices.settings) == is_real != ("workload.inputs" in " ".join(notes))
    assert choices.settings["tensor_parallel"] == (1, 2)
    joint, room = JointSpace(space), Room(space.baseline, models, recipes, site(4), 100)
    assert joint.config({"tensor_parallel": 2, "instance_count": 4}).instance_count == 2
    assert "needs 8 GPUs" in room.obstacle(joint.config({"tensor_parallel": 2, "data_parallel": 4}))


def test_a_config_whose_weights_and_cache_cannot_fit_is_skipped(tmp_path):
    model = checkpoint(tmp_path)
    recipes = {name: preset_recipe(name) for name in ("vllm", "trtllm")}
    models = {config(model, name).variant: model for name in recipes}
    room = Room(config(model), models, recipes, site(2), 1000)
    # A token's cache is 128 KB, and nine tenths of 24 GB leave 6.6 for it.
    assert room.cache_tokens(config(model)) == pytest.approx(6.6 * 8192)
    assert room.cache_tokens(config(model, kv_precision="fp8")) == pytest.approx(13.2 * 8192)
    for unfit in ({"memory_share": 0.6}, {"precision": "fp32"}, {"context": 65536}):
        assert "GB more than it has" in room.obstacle(config(model, **unfit))
        assert room.obstacle(config(model, tensor_parallel=2, **unfit)) is None
    assert room.obstacle(config(model, precision="fp8", memory_share=0.6)) is None
    assert room.obstacle(config(model, "trtllm", memory_share=0.1)) is None
    assert "1,000 tokens" in room.obstacle(config(model, context=512))
    # If the baseline should not fit and runs, the reckoning is wrong.
    assert replace(room, site=site(1, gb=8)).obstacle(config(model, memory_share=0.6)) is None


def test_a_config_that_its_server_would_refuse_or_overflow_is_skipped(named):
    recipes = {name: preset_recipe(name) for name in ("vllm", "sglang", "llamacpp")}
    room = Room(config(named), {}, recipes, site(1), 100, 80)
    small = {"max_batched_tokens": 512}
    assert "refuses" in room.obstacle(config(named, **small).but(max_batch_size=1024))
    assert room.obstacle(config(named, "sglang", **small).but(max_batch_size=1024)) is None
    assert room.obstacle(config(named, context=2048, **small)) is None
    whole = config(named, context=2048, chunked_prefill=False, **small)
    assert "without chunked_prefill" in room.obstacle(whole)
    shared = config(named, "llamacpp", context=256)
    assert room.cache_tokens(shared) == 256 and room.obstacle(shared.but(max_batch_size=3)) is None
    assert "need 320 tokens" in room.obstacle(shared.but(max_batch_size=4))


@pytest.mark.parametrize(
    ("keys", "bits", "values"),
    [
        ({}, 16, 65536),
        ({"quantization_config": {"bits": 4}}, None, 65536),
        ({"sliding_window": 4096}, 16, 0),
        ({"sliding_window": 4096, "use_sliding_window": False}, 16, 65536),
        ({"layer_types": ["sliding_attention", "full_attention"] * 16}, 16, 32768),
        ({"kv_lora_rank": 512}, 16, 16384),
    ],
)
def test_a_checkpoints_size_is_a_lower_bound(tmp_path, keys, bits, values):
    assert size_of(checkpoint(tmp_path, **keys)) == Size(15 * GB, bits, values)


def test_a_gguf_files_size_and_an_unknown_models(tmp_path, named):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_block_count(30)
    writer.add_embedding_length(576)
    writer.add_head_count(9)
    writer.add_head_count_kv(3)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert size_of(open_llm("m.gguf", tmp_path, "model")).cached_values == 30 * 2 * 3 * 64
    assert size_of(named) is None
