"""Writes studies/smollm2/: HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0) as an f16 GGUF file,
and prompts to score it on. `python scripts/prepare_smollm2.py [FOLDER]`

conda-forge's llama.cpp has no converter, and the one in its sources needs torch and transformers.
"""

import json
import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE = "SmolLM2-135M-Instruct-f16.gguf"
QUESTIONS = {
    "What is the capital of {}?": "France Japan Egypt Peru Canada Kenya Norway India",
    "What colour is a {}?": "banana lemon tomato carrot crow swan plum lime",
    "What is the opposite of {}?": "hot tall early heavy open rich loud wet",
    "Name one use of a {}.": "hammer spoon ladder pencil rope candle needle bucket",
    "Where does a {} live?": "camel penguin rabbit whale bee lion frog owl",
    "What does a {} do?": "nurse pilot baker judge farmer dentist tailor teacher",
    "How do I cook {}?": "rice eggs pasta beans fish onions lentils potatoes",
    "Why is {} important?": "sleep water reading exercise honesty rain music practice",
}


def fetch(name: str) -> Path:
    return Path(hf_hub_download(REPOSITORY, name))


def add_vocabulary(writer: gguf.GGUFWriter, config: dict) -> None:
    tokenizer = json.loads(fetch("tokenizer.json").read_text(encoding="utf-8"))
    ids, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(ids))]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(
        json.loads(fetch("tokenizer_config.json").read_text())["chat_template"]
    )


def convert(path: Path) -> None:
    config, writer = json.loads(fetch("config.json").read_text()), gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_vocabulary(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in sorted(safetensors.deserialize(fetch("model.safetensors").read_bytes())):
        assert tensor["dtype"] == "BF16"
        widened = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        values = widened.view(np.float32).reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):
            # Rotary pairs are neighbours in llama.cpp, and half a head apart in transformers.
            values = (
                values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        stored = values.astype(np.float16) if values.ndim > 1 else values
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    convert(folder / f"{FILE}.partial")
    (folder / f"{FILE}.partial").replace(folder / FILE)
    prompts = [form.format(word) for form, words in QUESTIONS.items() for word in words.split()]
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": p}) + "\n" for p in prompts)
    )
    print(f"Wrote {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "studies" / "smollm2")
