"""Runs the preset `dynamo` against Dynamo's real front end, with its mocker for the vLLM worker.

    python -m venv ENV && ENV/bin/pip install ai-dynamo==1.6.1
    python scripts/check_dynamo.py ENV

It checks a study, runs it, exports the winner, and asks the export's serve.sh for an answer.
The worker opens ports on every address, so all of that happens in a network namespace that has only
loopback. The mocker's tokens are random, so quality is not checked.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import yaml

from autotune.serving.server import ConfigFailed
from autotune.serving.triton import Endpoint
from autotune.study.presets import preset_recipe

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
AS_MOCKER = {"dynamo.vllm": "dynamo.mocker", "--model": "--model-path"}
AS_MOCKER |= {"--served-model-name": "--model-name"}
SIOCSIFFLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49
PROMPT_TOKENS, OUTPUT_TOKENS, PORT = 200, 16, 8000


def write_study(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    for name in FILES:
        hf_hub_download(TOKENIZER, name, local_dir=folder / "smol")
    recipe = preset_recipe("dynamo")
    own = {
        key: [[AS_MOCKER.get(word, word) for word in command] for command in getattr(recipe, key)]
        for key in ("commands", "help")
    }
    study = {
        "model": "smol",
        "target": {"ttft_p90_ms": 500, "tpot_p90_ms": 50},
        "workload": {"prompt_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS},
        "search_space": {
            "backend": "dynamo",
            "max_batch_size": [2, 4, 8],
            "max_batched_tokens": [512, 8192],
            "servers": {"dynamo": own | {"devices": ["cpu"]}},
        },
        "objectives": ["throughput"],
        "budget": {"minutes": 2, "trials": 3, "rounds": 0, "soak_seconds": 5},
    }
    (folder / "dynamo.yaml").write_text(yaml.safe_dump(study))


def autotune(*arguments: str) -> str:
    command = [sys.executable, "-m", "autotune", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def tune_and_serve() -> None:
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
    autotune("check", "dynamo.yaml")
    winner = json.loads(autotune("run", "dynamo.yaml", "--json"))["front"][0]
    assert (winner["tokens"]["prompt"], winner["tokens"]["output"]) == (
        PROMPT_TOKENS,
        OUTPUT_TOKENS,
    )
    print(autotune("export", "dynamo", "out"))
    request = {"model": "smol", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    with subprocess.Popen(["out/smol/serve.sh"], stderr=subprocess.DEVNULL) as server:
        try:
            answer, deadline = None, time.monotonic() + 120
            while answer is None and time.monotonic() < deadline:
                with suppress(ConfigFailed):
                    answer = Endpoint(("127.0.0.1", PORT)).json("/v1/chat/completions", request)
                time.sleep(0.5)
        finally:
            server.terminate()
    assert answer and answer["usage"]["completion_tokens"], answer
    print(f"The export answers. Its winner carried {winner['throughput_rps']} requests/s.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        tune_and_serve()
    elif len(sys.argv) != 2 or not (Path(sys.argv[1]) / "bin" / "python3").exists():
        sys.exit(__doc__)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_study(Path(scratch))
            path = f"{Path(sys.argv[1]).absolute() / 'bin'}:{os.environ['PATH']}"
            own = {"PATH": path, "AUTOTUNE_HOME": f"{scratch}/home", "HF_HUB_OFFLINE": "1"}
            inside = ["unshare", "-rn", sys.executable, Path(__file__).absolute(), "--inside"]
            sys.exit(subprocess.run(inside, cwd=scratch, env=os.environ | own).returncode)
