"""Describes a model as the user gave it."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.model import pbtxt
from autotune.model.batch_axis import lengthwise_inputs
from autotune.model.conversion import Conversion
from autotune.model.files import hashes
from autotune.model.graph import Graph
from autotune.model.signature import Tensor, tensors
from autotune.records import digest

CLIENT = "autotune-client"  # the folder of an export that holds what its clients need
EXAMPLES, ALERTS = "autotune-examples.json", "autotune-alerts.yml"
EXPORT_FILES = ("config.pbtxt", "autotune-manifest.json", CLIENT, EXAMPLES, ALERTS)


@dataclass(frozen=True)
class Padding:
    """Says that a model's sequences may be cut or padded, since a mask hides their ends and no
    output has their length."""

    mask: str
    longest: int  # of the study's requests
    is_sent: bool  # requests come with padding
    fixed: tuple[str, ...]  # the inputs whose length the graph declares


@dataclass(frozen=True)
class Model:
    source: str
    path: Path
    revision: str | None
    version: int
    config: pbtxt.ModelConfig
    files: dict[str, Path]  # by path in the model folder, config.pbtxt apart
    graph: Graph | None = None  # of an ONNX model
    torch: str | None = None  # the kind of a PyTorch model: script, exported or compiled
    convolves: bool = False  # a PyTorch model has convolutions
    has_default_batch: bool = False  # its max_batch_size is Triton's default, and not its own
    is_given_a_batcher: bool = False  # the server adds a dynamic batcher whenever it has none
    notes: tuple[str, ...] = ()
    given_precision: str | None = None
    calls: tuple[str, ...] = ()  # the models of its steps, or that its code names
    members: dict[str, "Model"] = field(default_factory=dict)  # nested ones too, callees first
    conversion: Conversion | None = None  # if it was given in another format than ONNX
    padding: Padding | None = None
    packages: tuple[str, ...] = ()  # that its Python code needs, beside numpy
    forms: dict[str, "Model"] = field(default_factory=dict)  # itself in other files, by backend

    @property
    def name(self) -> str:
        return str(self.config.name)

    @property
    def backend(self) -> str:
        return "ensemble" if pbtxt.is_ensemble(self.config) else str(self.config.backend)

    @property
    def sequencers(self) -> list[Any]:
        """List the sequence batchers that clients feed; an iterative one makes its own steps."""
        found = (c.sequence_batching for c in self._facing if c.HasField("sequence_batching"))
        return [batcher for batcher in found if not batcher.iterative_sequence]

    @property
    def stateful(self) -> bool:
        return bool(self.sequencers)

    @property
    def decoupled(self) -> bool:
        return any(c.model_transaction_policy.decoupled for c in self._facing)

    @property
    def _facing(self) -> list[pbtxt.ModelConfig]:
        """List the configs that clients deal with: the model's own, and an ensemble's steps'."""
        inner = self.calls if pbtxt.is_ensemble(self.config) else ()
        return [self.config, *(c for name in inner for c in self.members[name]._facing)]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        declared = tensors(self.config.input, self.config.max_batch_size > 0)
        long = lengthwise_inputs(self.graph) if self.graph else ()
        return tuple(replace(tensor, lengthwise=tensor.name in long) for tensor in declared)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """Return the output tensors. A decoupled model's are all of its responses joined."""
        declared = tensors(self.config.output, self.config.max_batch_size > 0)
        return tuple(
            replace(t, shape=(*t.shape[:-1], -1)) if self.decoupled and t.datatype != "BYTES" else t
            for t in declared
        )

    @property
    def convertible(self) -> bool:
        """Say whether the runner can serve the model; if not, only its serving knobs are tuned."""
        return bool(self.graph or self.torch)

    @property
    def needs_runner(self) -> bool:
        """Say whether only the runner can serve the model: Triton takes no uncompiled .pt2."""
        return self.torch == "exported"

    @property
    def precision(self) -> str | None:
        return self.graph.precision if self.graph else self.given_precision

    @cached_property
    def hash(self) -> str:
        return digest(hashes(self.files))

    @property
    def readable(self) -> tuple[str, ...]:
        """List the backends that the model has files for."""
        return self.backend, *self.forms

    def read_by(self, backend: str | None) -> "Model":
        """Return the model in the files that a backend reads, if it has those too."""
        if backend not in self.forms:
            return self
        config = pbtxt.copy(self.config)
        config.backend = backend
        return replace(self.forms[backend], config=config, padding=self.padding)

    def completed(self, served: pbtxt.ModelConfig) -> "Model":
        """Return the model with the tensors and batch limit that a server read from its files."""
        config = pbtxt.copy(self.config)
        config.max_batch_size = served.max_batch_size
        for name in ("input", "output"):
            config.ClearField(name)
            getattr(config, name).extend(getattr(served, name))
        if served.HasField("dynamic_batching") and not config.HasField("sequence_batching"):
            config.dynamic_batching.SetInParent()
        if served.model_transaction_policy.decoupled:
            config.model_transaction_policy.decoupled = True
        added = config.HasField("dynamic_batching") and not self.config.HasField("dynamic_batching")
        return replace(self, config=config, is_given_a_batcher=added)

    def with_default_batch(self, size: int) -> "Model":
        """Return the model as a server with that default-max-batch-size would complete it."""
        if not self.has_default_batch:
            return self
        config = pbtxt.copy(self.config)
        config.max_batch_size = max(1, size)  # 0 and 1 alike run each request by itself
        if size <= 1 and not config.dynamic_batching.ByteSize():
            config.ClearField("dynamic_batching")
        return replace(self, config=config)


def safe_name(name: str) -> str:
    """Make a name safe for a folder, a URL and a process that reads only ASCII paths."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).lstrip(".") or "model"
