"""Whole runs of LLM servers: the real llama.cpp, and a scripted server behind the other presets."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import yaml

from autotune.errors import BadInput
from autotune.export.launcher import launchers
from autotune.kinds import prepare
from autotune.kinds.baseline import open_bench
from autotune.kinds.llm.model import open_llm
from autotune.serving.server import ConfigFailed
from autotune.serving.triton import Endpoint
from autotune.study.presets import preset_recipe
from autotune.study.reader import read_study
from autotune.variants.launch import Launch
from tests.postgres import tool
from tests.servers import eventually, first_of_free_ports, install_triton, nothing_left
from tests.stand_ins import executable, script
from tests.stand_ins.openai_server import serving

slow = pytest.mark.slow
ROOT = Path(__file__).parents[1]
LENGTHS = {"prompt_tokens": 12, "output_tokens": 4}
SCRIPTED = {
    "commands": [[*map(str, script("openai_server.py")), "--port", "{port}", "{model}"]],
    "devices": ["cpu"],
    "environment": {"ODD": "it's $HOME; {host}"},
    "knobs": {"max_batch_size": ["--slots", "{value}"], "precision": ["{value}"]},
}


def write(folder, **keys):
    keys = {"model": "org/m", "target": {"ttft_p50_ms": 200}, "workload": LENGTHS} | keys
    (folder / "s.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return folder / "s.yaml"


@contextmanager
def served(path):
    port = first_of_free_ports(3)  # replicas take the next ones
    with subprocess.Popen([path], env=os.environ | {"PORT": str(port)}) as process:
        endpoint = Endpoint(("127.0.0.1", port))

        def ready():
            assert process.poll() is None
            with suppress(ConfigFailed):
                return endpoint.call("/health")

        try:
            eventually(ready)
            family = psutil.Process(process.pid).children(recursive=True)
            yield endpoint
        finally:
            process.terminate()
    assert not psutil.wait_procs(family, 60)[1]


@slow
def test_two_servers_in_one_study_and_their_night(cli, tmp_path, monkeypatch):
    rows = [{"prompt": f"say w{n}", "label": f"W{n}"} for n in range(12)]
    (tmp_path / "eval.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write(
        tmp_path,
        quality={"data": "eval.jsonl", "labels": "label"},
        search_space={
            "backend": ["first", "second", "vllm"],
            "max_batch_size": 2,
            "instance_count": 2,
            "backends": {"second": {"precision": "q4"}},
            "servers": {
                "first": SCRIPTED,
                "second": SCRIPTED,
                "vllm": {"commands": [["no-such-program"]]},
            },
        },
        objectives=["throughput"],
        server={"price_per_hour": 3.6},
        budget={"trials": 3, "minutes": 3, "soak_seconds": 3, "rounds": 0},
    )
    with nothing_left():
        [night] = cli.json("nightly", "s.yaml", "--export-to", "out")["studies"]
    result, trials = night["result"], cli.json("trials", "s")["trials"]
    _, tuned, wrong = sorted(trials, key=lambda trial: trial["config"]["backend"])
    assert [t["quality"]["score"] for t in (trials[0], tuned, wrong)] == [1, 1, 0]
    assert wrong["config"]["backend"] == "second"
    assert wrong["failure"] == "quality" and "not on PATH" in result["left_out"][0]["reason"]
    winner = result["front"][0]
    assert 50 <= winner["ttft_ms"]["p50"] <= 200 and winner["tokens"]["prompt"] == 12
    assert winner["output_tokens_per_s"] == pytest.approx(4 * winner["throughput_rps"], rel=0.01)
    assert winner["cost_per_million_tokens"] == pytest.approx(
        1000 / winner["output_tokens_per_s"], rel=0.01
    )
    assert night["action"] == "exported"
    assert "Time to first token" in (tmp_path / ".autotune" / "reports" / "s.html").read_text()

    assert "concurrent load" not in cli("export", "s", "out", "--trial", tuned["trial"]).stderr
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(tool('nginx')).parent}")
    with served(tmp_path / "out" / "m" / "serve.sh") as endpoint:
        launch = endpoint.json("/launch")
        ports = eventually(
            lambda: len({endpoint.json("/launch")["arguments"][1] for _ in "1234"}) == 2
        )
    assert ports and launch["arguments"][2:] == ["org/m", "--slots", "2"]
    assert launch["environment"]["ODD"] == "it's $HOME; 127.0.0.1"
    assert '-      "2"' in cli("export", "s", "out", "--trial", 0, "--dry-run").stdout


@slow
def test_a_running_endpoint_is_measured_and_keeps_its_secret(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret")
    with serving() as server:
        url = f"http://127.0.0.1:{server.server_port}/v1"
        attach = {"url": url, "headers": {"Authorization": "Bearer ${KEY}"}}
        write(tmp_path, server=attach, target={"ttft_p99_ms": 9000, "itl_p90_ms": 9000})
        assert "does not serve 'org/m'" in cli("check", "s.yaml", code=2).stderr
        done = cli(
            "measure", "s.yaml", "--set", "model=served", "--rate", 20, "--seconds", 1, "--json"
        )
        long = cli(
            "check", "s.yaml", "--set=model=served", "--set=workload.prompt_tokens=5000", code=2
        )
        run = cli("run", "s.yaml", "--set=model=served", "--set=budget.minutes=0.05")
    assert "its longest request fails: HTTP 400" in long.stderr and "export" not in run.stdout
    assert [t["config"]["device"] for t in cli.json("trials", "s")["trials"]] == ["unknown"]
    probe = json.loads(done.stdout)
    assert (probe["requests"], probe["errors"]) == (20, 0) and probe["output_tokens_per_s"] > 0
    assert (
        probe["ttft_ms"]["p50"] >= 50
        and probe["tpot_ms"]["p50"] > 0
        and "cannot prove" in done.stderr
    )
    assert server.requests[-1]["authorization"] == "Bearer s3cret" and "s3cret" not in done.stdout


@slow
@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("vllm", "--max-num-seqs 8 --kv-cache-dtype fp8 --no-enable-prefix-caching"),
        ("sglang", "--max-running-requests 8 --kv-cache-dtype fp8_e4m3 --disable-radix-cache"),
        ("trtllm", "--extra_llm_api_options {folder}/options.yaml --enable_chunked_prefill"),
        ("dynamo", "--max-num-seqs 8 --kv-cache-dtype fp8 --no-enable-prefix-caching"),
        ("nim", "--max-num-seqs 8 --kv-cache-dtype fp8 --no-enable-prefix-caching"),
        ("nim-sglang", "--max-running-requests 8 --kv-cache-dtype fp8_e4m3 --disable-radix-cache"),
    ],
)
def test_each_preset_starts_with_its_flags(tmp_path, monkeypatch, preset, expected):
    for program in ("vllm", "python3", "trtllm-serve", "docker"):
        executable(tmp_path / "bin" / program, *script("openai_server.py"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    knobs = [
        "max_batch_size=8",
        "kv_precision=FP8",
        "prefix_caching=false",
        "max_batched_tokens=",
        "memory_share=",
        f"servers.{preset}.devices=[cpu]",
    ]
    job = prepare(
        read_study(write(tmp_path, search_space=preset), [f"search_space.{k}" for k in knobs])
    )
    bench, [config] = open_bench(job, tmp_path / "cache"), job.space.configs()
    texts = bench.deployer.artifact(config).texts
    launch = Launch.model_validate_json(texts["launch.json"])
    assert expected in " ".join([*launch.commands[-1], *launch.environment.values()])
    assert preset != "trtllm" or yaml.safe_load(texts["options.yaml"]) == {
        "kv_cache_config": {"dtype": "fp8", "enable_block_reuse": False}
    }
    with nothing_left(), bench.open(config) as session:
        assert session.probe(20, 5, 0, "measure")[0].tokens.output == 4
    files = launchers(launch.but(replicas=2, gpus=2))
    subprocess.run(["bash", "-n"], input=files["serve.sh"], text=True, check=True)
    compose = [tool("docker-compose"), "-f", "-", "config", "--format", "json"]
    text = subprocess.check_output(
        compose, input=files["compose.yaml"], text=True, env=os.environ | {"IMAGE": "i"}
    )
    in_container = expected.format(folder="/model")
    assert in_container in " ".join(text.replace('",', "").replace('"', "").split())


def test_a_folder_and_a_program_beside_the_study_are_found_from_anywhere(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "config.json").touch()
    own = {"commands": [["./serve", "{model}"]], "devices": ["CPU"]}
    program = executable(tmp_path / "serve", "true")
    one, two = (
        prepare(read_study(write(tmp_path, model="weights", search_space={"servers": servers})))
        for servers in ({"a": own}, {"a": own, "b": own})
    )
    assert one.hash == two.hash
    texts = open_bench(one, tmp_path / "cache").deployer.artifact(one.space.baseline).texts
    files = launchers(Launch.model_validate_json(texts["launch.json"]))
    [service] = yaml.safe_load(files["compose.yaml"])["services"].values()
    assert service["entrypoint"] == [str(program), service["volumes"][-1]["target"]]
    assert service["volumes"][-1]["source"] == str(tmp_path / "weights")


@slow
def test_a_server_that_dies_as_it_starts_is_quoted(cli, tmp_path):
    write(tmp_path, model="crash", search_space={"servers": {"mine": SCRIPTED}})
    assert "CUDA out of memory; the server exited with 1" in cli("check", "s.yaml", code=1).stderr


@slow
@pytest.mark.skipif(np.__version__ >= "2", reason="the embedded Triton has no strings there")
def test_tritons_vllm_backend_is_tuned_through_its_model_json(cli, tmp_path):
    (tmp_path / "m" / "1").mkdir(parents=True)
    (tmp_path / "m" / "1" / "model.json").write_text('{"model": "org/m", "enforce_eager": true}')
    (tmp_path / "m" / "config.pbtxt").write_text(
        'backend: "vllm" instance_group { count: 1 kind: KIND_MODEL }'
    )
    triton = install_triton(tmp_path / "triton", vllm="stand_ins/vllm_backend.py")
    space, budget = {"max_batch_size": 16, "prefix_caching": False}, {"trials": 2, "minutes": 0.05}
    write(tmp_path, model="m", server={"binary": str(triton)}, search_space=space, budget=budget)
    result = cli.json("run", "s.yaml")
    assert result["front"][0]["tokens"] == {
        "prompt": None,
        "output": 4,
        "per_chunk": 2,
        "cached_share": None,
    }
    assert any("bound itl too" in warning for warning in result["warnings"])
    cli("export", "s", "out", "--trial", 1)
    assert json.loads((tmp_path / "out" / "m" / "1" / "model.json").read_text()) == {
        "model": "org/m",
        "enforce_eager": True,
        "max_num_seqs": 16,
        "enable_prefix_caching": False,
    }
    assert "max_batch_size" not in (tmp_path / "out" / "m" / "config.pbtxt").read_text()


@slow
def test_smollm2_on_the_real_llama_server_in_short(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(tool('llama-server')).parent}:{os.environ['PATH']}")
    made = subprocess.run(
        [sys.executable, ROOT / "scripts" / "prepare_smollm2.py", tmp_path / "smollm2"],
        capture_output=True,
        text=True,
    )
    if made.returncode and "huggingface" in made.stderr.splitlines()[-1]:
        pytest.skip("the model cannot be fetched")
    assert made.returncode == 0, made.stderr
    prompts = tmp_path / "smollm2" / "prompts.jsonl"
    rows = ({"prompt": f"The capital of {land} is"} for land in ("Peru", "Japan", "Chad", "Italy"))
    prompts.write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "s.yaml").write_text((ROOT / "studies" / "smollm2.yaml").read_text())
    short = {
        "target": "{ttft_p50_ms: 20000, tpot_p50_ms: 20000}",
        "workload": "{prompt_tokens: 5, output_tokens: 2}",
        "server.endpoint": "completions",
        "quality.max_tokens": 3,
        "search_space.precision": "q8_0",
        "search_space.max_batch_size": 2,
        "budget": "{minutes: 0.1, rounds: 0}",
    }
    # Its threads spin as they wait for each other, which crawls on a busy machine.
    [command] = preset_recipe("llamacpp").commands
    alone = [word.replace("{threads}", "1") for word in command]
    short["search_space.servers.llamacpp.commands"] = json.dumps([alone])
    result = cli.json("run", "s.yaml", *(f"--set={key}={value}" for key, value in short.items()))
    baseline, built = cli.json("trials", "s")["trials"]
    assert (baseline["config"]["precision"], built["config"]["precision"]) == ("f16", "q8_0")
    assert built["quality"]["metric"] == "kl_divergence" and 0 < built["quality"]["score"] < 0.02
    assert [result["front"][0]["tokens"][key] for key in ("prompt", "output")] == [5, 2]
    cli("export", "s", "out", "--trial", 1)
    with served(tmp_path / "out" / "SmolLM2-135M-Instruct-f16" / "serve.sh") as endpoint:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        request = {"messages": question, "max_tokens": 12, "temperature": 0}
        answer = endpoint.json("/v1/chat/completions", request, timeout_s=300)
        assert endpoint.json("/props")["total_slots"] == 2
    assert "Paris" in answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"search_space": {"backend": "vlm"}, "server": {"protocol": "openai"}},
            "did you mean 'vllm'",
        ),
        (
            {"search_space": {"servers": {"x": {"commands": ["serve --port 1"]}}}},
            "no shell runs it",
        ),
        (
            {"search_space": {"servers": {"x": {"commands": [["a", "{prot}"]]}}}},
            "did you mean 'port'",
        ),
        (
            {"search_space": {"servers": {"x": {"environment": {"HF_TOKEN": "t"}}}}},
            "would be stored",
        ),
        (
            {"search_space": {"servers": {"x": SCRIPTED}, "config": {"beam": 2}}},
            "no preset has this knob",
        ),
        (
            {"search_space": "vllm", "workload": {"output_tokens": {"min": 9, "max": 2}}},
            "no distribution",
        ),
        ({"search_space": {"servers": {"x": {"ready": "/"}}}}, "nothing says how to start"),
        (
            {"search_space": {"servers": {"x": {"commands": [["a", "--api-key=k"]]}}}},
            "would be stored",
        ),
        (
            {"search_space": {"servers": {"x": {"commands": [[sys.executable, "-m", "no.such"]]}}}},
            "has no package no",
        ),
        ({"search_space": {"servers": {"x": SCRIPTED}, "device": "gpu"}}, "needs a GPU"),
        (
            {
                "search_space": "vllm",
                "target": {"tpot_p50_ms": 9},
                "workload": {"output_tokens": 1},
            },
            "one token has no tpot",
        ),
        ({"search_space": "vllm", "model": "--help"}, "for a flag"),
        ({"model": "none.gguf"}, "does not exist"),
        ({"model": "cut.gguf"}, "cut short"),
    ],
)
def test_bad_input(tmp_path, keys, words):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(BadInput, match=words):
        prepare(read_study(write(tmp_path, **keys)))


def test_a_gguf_files_type_is_found_behind_its_vocabulary(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([0.5, 1.5])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert open_llm("m.gguf", tmp_path, "model").precision == "q4_k_m"
