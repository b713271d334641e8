"""Works out what an LLM's weights and KV cache take, and so which configs cannot fit a device.

Each size is a lower bound, so that no config is skipped that could have run.
"""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.hardware.host import read_host
from autotune.kinds.llm.gguf import read_counts
from autotune.model.source import Model
from autotune.records import Config, Variant
from autotune.study.recipe import Recipe
from autotune.study.site import Site

GB = 2**30
USUAL_BITS, USUAL_SHARE = 16, 0.9  # what servers load and cache at, and take of a GPU
# A model with such a key has layers whose cache does not grow with each token.
BOUNDED_CACHE = re.compile(r"sliding_window|attention_chunk|mamba|ssm|hybrid|linear_|kv_shared")


@dataclass(frozen=True)
class Size:
    """The size of one model, as it is stored."""

    weight_bytes: int
    bits: int | None  # of each weight; None if it is quantized, and served so
    cached_values: int  # for each token, over all layers; 0 if that is not known
    context: int | None = None  # that it was trained for


@dataclass(frozen=True)
class Room:
    """Knows what the devices of a study's servers can hold."""

    baseline: Config
    models: Mapping[Variant, Model]
    recipes: Mapping[str, Recipe]
    site: Site
    longest_tokens: int  # of a request with its answer, or fewer
    usual_tokens: int = 0  # the same, of an average one

    def obstacle(self, config: Config) -> str | None:
        """Say why a config cannot serve the workload here, or return None if it may."""
        gpus, context = len(self.site.other_gpus) + 1, _number(config, "context")
        if config.devices > gpus:
            return f"it needs {config.devices} GPUs, of the {gpus} that there are to use"
        if context and context < self.longest_tokens:
            return f"the longest request has {self.longest_tokens:,} tokens or more"
        if why := self._overflow(config) or self._small_step(config):
            return why
        # A server that runs the baseline against our reckoning keeps some of it elsewhere.
        return None if self._shortfall(self.baseline) else self._shortfall(config)

    def cache_tokens(self, config: Config) -> float:
        """Return about how many tokens the KV cache of one copy of the model holds."""
        _, token_bytes, spare = self._bytes(config)
        fitting = spare / token_bytes if token_bytes and spare > 0 else math.inf
        return min(fitting, self._shared_context(config))

    def _shared_context(self, config: Config) -> float:
        """Return how many tokens all the slots have between them, where a server bounds that."""
        if self.recipes[config.backend].context_of != "slots":
            return math.inf
        size = self._sizes.get((config.backend, config.name))
        return _number(config, "context") or (size and size.context) or math.inf

    def _overflow(self, config: Config) -> str | None:
        needed, context = config.max_batch_size * self.usual_tokens, self._shared_context(config)
        if needed <= context:
            return None
        return f"its slots need {needed:,} tokens when full, and share a context of {context:,.0f}"

    def _small_step(self, config: Config) -> str | None:
        step = _number(config, "max_batched_tokens")
        if not (step and self.recipes[config.backend].needs_whole_steps):
            return None
        if step < config.max_batch_size:
            return "its server refuses a max_batched_tokens that is under max_batch_size"
        is_chunked = str(config.settings.get("chunked_prefill")).lower() != "false"
        if not is_chunked and step < (_number(config, "context") or self.longest_tokens):
            return "without chunked_prefill, its server needs a max_batched_tokens of the context"
        return None

    def _shortfall(self, config: Config) -> str | None:
        weights, token_bytes, spare = self._bytes(config)
        cache = token_bytes * (_number(config, "context") or self.longest_tokens)
        if cache <= spare:
            return None
        words = (
            f"its weights take {weights / GB:.3g} GB and one request's cache {cache / GB:.3g} GB"
        )
        return f"{words}, which is {(cache - spare) / GB:.3g} GB more than it has"

    def _bytes(self, config: Config) -> tuple[float, float, float]:
        """Return the bytes of one copy's weights, of a token's cache, and of room for that."""
        size, gpu = self._sizes.get((config.backend, config.name)), self.site.gpu
        if size is None or not self.site.cores or (config.on_gpu and not (gpu and gpu.memory_mb)):
            return 0, 0, math.inf
        recipe, weights = self.recipes[config.backend], float(size.weight_bytes)
        if size.bits and not config.name:
            weights *= (_bits(config.precision) or min(size.bits, USUAL_BITS)) / size.bits
        if str(config.settings.get("expert_parallel")).lower() == "true":
            weights /= config.schedulers / config.instance_count
        device = (gpu.memory_mb or 0) * 2**20 * config.shards if gpu and config.on_gpu else 0
        share = _number(config, "memory_share") or USUAL_SHARE
        if "cpu" in recipe.devices:  # it keeps what a GPU cannot hold in the host's memory
            spare = device + (read_host().memory_gb * GB - weights) / config.schedulers
        elif recipe.memory_share_of == "free":
            spare = share * (device - weights)
        else:
            spare = share * device - weights
        return weights, size.cached_values * (_bits(config.kv_precision) or USUAL_BITS) / 8, spare

    @cached_property
    def _sizes(self) -> dict[tuple[str, str | None], Size | None]:
        """Read each model's size, which is first needed once the baseline's server has it."""
        return {(v.backend, v.name): size_of(model) for v, model in self.models.items()}


def size_of(model: Model) -> Size | None:
    """Return the size of a GGUF file or a checkpoint, or None if its files are not on this host."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, ImportError):
        if model.files and model.path.is_file():
            return _gguf_size(model)
        if folder := model.path if model.files else _cached_folder(model.source):
            return _checkpoint_size(folder)
    return None


def _cached_folder(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, "config.json")
    return Path(found).parent if isinstance(found, str) else None


def _gguf_size(model: Model) -> Size:
    counts, values = read_counts(model.path, "model"), 0
    with suppress(KeyError, ZeroDivisionError):
        width = counts["embedding_length"] // counts["attention.head_count"]
        widths = (counts.get(f"attention.{each}_length", width) for each in ("key", "value"))
        if not any(BOUNDED_CACHE.search(key) or "lora" in key for key in counts):
            values = counts["block_count"] * counts["attention.head_count_kv"] * sum(widths)
    bits = _bits(model.precision)
    # A block of quantized weights has its scale too, which is up to one more bit for each.
    bits = bits and bits + (bits < USUAL_BITS)
    return Size(model.path.stat().st_size, bits, values, counts.get("context_length"))


def _checkpoint_size(folder: Path) -> Size:
    whole = json.loads((folder / "config.json").read_bytes())
    if (index := folder / "model.safetensors.index.json").exists():
        stored = int(json.loads(index.read_bytes())["metadata"]["total_size"])
    else:
        stored = (folder / "model.safetensors").stat().st_size
    keys = whole | (whole.get("text_config") or {})
    bits = _bits(keys.get("dtype") or keys.get("torch_dtype")) or 32
    return Size(stored, None if keys.get("quantization_config") else bits, _cached_values(keys))


def _cached_values(keys: dict[str, Any]) -> int:
    with suppress(KeyError, TypeError):
        layers, heads = keys["num_hidden_layers"], keys["num_attention_heads"]
        unused = ("sliding_window",) if keys.get("use_sliding_window") is False else ()
        if keys.get("layer_types"):
            layers = keys["layer_types"].count("full_attention")
        elif any(BOUNDED_CACHE.search(k) and v and k not in unused for k, v in keys.items()):
            return 0
        if keys.get("kv_lora_rank"):  # latent attention caches one short vector
            return int(layers * keys["kv_lora_rank"])
        width = keys.get("head_dim") or keys["hidden_size"] // heads
        return int(2 * layers * keys["num_key_value_heads"] * width)
    return 0


def _bits(precision: str | None) -> int | None:
    """Return the first number in a precision's name: 8 for fp8_e4m3, and 4 for q4_k_m."""
    found = re.search(r"\d+", precision or "")
    return int(found[0]) if found else None


def _number(config: Config, setting: str) -> float | None:
    with suppress(TypeError, ValueError):  # a server may also take a word, such as `auto`
        return float(config.settings.get(setting))  # type: ignore[arg-type]
    return None
