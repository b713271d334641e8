"""Defines what a backend provides. To add one: a file in `backends`, and a row in `BACKENDS`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.errors import BadInput, plain_words
from autotune.model.files import files_under
from autotune.model.pbtxt import ModelConfig
from autotune.model.source import Model
from autotune.records import Config, Variant
from autotune.records.backends import backend_row
from autotune.study.site import Gpu, Site
from autotune.study.space import Knobs
from autotune.variants.cache import Built

if TYPE_CHECKING:
    from autotune.variants.builder import Builder

# The "min", "opt" and "max" shapes of each input that has a dynamic axis.
ShapeProfile = Mapping[str, Mapping[str, tuple[int, ...]]]
RUNNER = Path(__file__).with_name("runner.py")
MODEL_SOURCES = (
    "give an .onnx or .plan file, a Triton model folder, a checkpoint's folder or ORG/REPO, "
    "or a file of XGBoost, LightGBM or skops"
)
# The compute capability from which a GPU computes in each precision.
CAPABILITIES = {"tf32": (8, 0), "fp16": (5, 3), "bf16": (8, 0), "int8": (6, 1), "fp8": (8, 9)}


class Unbuildable(Exception):
    """A variant cannot be built, and is left out. The message is the reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(plain_words(reason))


class OutOfMemory(Unbuildable):
    """An engine's build ran out of the GPU's memory, and a smaller one might not."""


@dataclass(frozen=True)
class Backend:
    """A way to run a model. The defaults suit one of Triton's that is tuned only on its knobs."""

    name: str
    reads: str | None = None  # the backend whose models can be built for this one
    devices: tuple[str, ...] = ("cpu", "gpu")
    platforms: tuple[str, ...] = ()  # by which a config.pbtxt may name it
    suffixes: tuple[str, ...] = ()  # of its models' files
    knobs: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # its own, with defaults
    lower_precisions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by device
    threads_parameter: str | None = None  # in config.pbtxt
    runner: Path = RUNNER  # serves it where Triton cannot
    package: str | None = None  # what the runner needs for it
    gpu_package: str | None = None  # the same on a GPU, if that has another name
    extra: str = ""  # autotune's extra that installs the package
    cuda_fix: str = ""  # how to get a build of the package that has CUDA
    mixed_provider: str | None = None  # the label of a baseline that Triton partly lowers to tf32
    runs_user_code: bool = False
    builds_engines: bool = False  # an engine has its plans for every batch size built in
    takes_any_batch: bool = False  # whatever max_batch_size its model declares
    overlaps_batches: bool = False  # under load, its statistics count a wait as part of a batch
    sets_threads_once: bool = False  # so that another number of threads needs a new server

    def open_file(self, model: Model, like: Model | None, place: str) -> Model:
        """Complete the Model for a single file. `like` is the model that it is a variant of."""
        raise BadInput(place, f"{model.path} is not a model's file or folder", MODEL_SOURCES)

    def open_folder(self, model: Model, home: Path) -> Model:
        """Fill in a model's files from `home`, the folder of the version that is served."""
        found, prefix = files_under(model.path), f"{model.version}/"
        own = {name: path for name, path in found.items() if name.startswith(prefix)}
        return replace(model, files=model.files | own)

    def may_complete(self, model: Model) -> bool:
        """Say whether Triton might add to a config that declares all of its tensors."""
        return backend_row(self.name).executes

    def has_cuda(self) -> bool:
        """Say whether the package that is installed here can use a GPU."""
        return True

    def as_given(self, variant: Variant, model: Model, site: Site) -> Variant:
        """Fill in the provider and the precision in which Triton would run a model on a GPU."""
        return variant

    def notes(self, model: Model, given: Config) -> Iterable[str]:
        """Return a note on each part of a model's config.pbtxt that has no effect."""
        return ()

    def providers(
        self, asked: Knobs, model: Model, given: Variant, on_gpu: bool
    ) -> Sequence[str | None]:
        """List the execution providers or compilers to try; None stands for the usual way."""
        return [None]

    def takes(self, knob: str, variant: Variant, model: Model) -> bool:
        """Say whether one of the backend's own knobs has an effect on a variant."""
        return True

    def obstacle(self, variant: Variant, model: Model, site: Site) -> str | None:
        """Say why a variant cannot run as named, as far as is known without building it."""
        return None

    def needs_shapes(self, variant: Variant) -> bool:
        """Say whether a variant must be built for the range of shapes that it will meet."""
        return self.builds_engines

    def is_unchanged(self, variant: Variant, model: Model, site: Site) -> bool:
        """Say whether a variant is served just as the model was saved."""
        return False

    def finish(self, folder: Path, variant: Variant, scratch: Path) -> None:
        """Turn the folder's model into what this backend loads, in the build's own process. Raise
        Unbuildable unless the result computes in the variant's precision."""

    def compile(self, builder: "Builder", built: Built, job: "EngineJob") -> Built:
        """Do the part of a build that needs the server's own tools."""
        return built

    def name_variant(
        self, config: ModelConfig, given: ModelConfig, variant: Variant, profile: ShapeProfile
    ) -> None:
        """Write into a config.pbtxt the provider and precision of a variant that was built."""

    def runner_precision(self, variant: Variant, as_given: bool) -> str | None:
        """Return the precision that the runner is told to compute in."""
        return variant.precision

    def runner_reads(self, variant: Variant, path: str) -> bool:
        """Say whether the runner obeys this field under `optimization` or `parameters`."""
        return False

    def builds_as_it_loads(self, config: ModelConfig) -> bool:
        """Say whether loading this config builds an engine, and so needs far more time."""
        return False

    def set_threads(self, tuned: ModelConfig, threads: int, instances: int) -> None:
        """Write each instance's threads into a config.pbtxt for Triton's own backend."""
        tuned.parameters[str(self.threads_parameter)].string_value = str(threads)

    def name_native(self, config: ModelConfig, variant: Variant, file: str) -> None:
        """Add to a config.pbtxt what Triton's own backend needs to load that file."""

    def lay_out_native(self, folder: Path) -> None:
        """Arrange a version's folder as Triton's own backend needs it."""

    def native_obstacle(self, config: Config, file: Path, measured: ModelConfig) -> str | None:
        """Say why Triton's own backend cannot serve what the runner was measured with."""
        return None

    def export_warnings(self, config: Config, served: ModelConfig, native: bool) -> Iterable[str]:
        """List the warnings for an exported config; with `native`, for one without the runner."""
        return ()


@dataclass(frozen=True)
class EngineJob:
    model: Model
    variant: Variant
    profile: ShapeProfile
    deadline: float


@dataclass(frozen=True)
class Trtexec:
    """A server's own trtexec. `run` takes flags, a time limit in seconds and a folder, which is
    removed when its context ends. It gives None on success, and otherwise what went wrong."""

    version: str
    origin: str  # the image, if any
    run: Callable[[Sequence[str], float, Path], AbstractContextManager[str | None]]


def gpu_obstacle(precision: str | None, gpu: Gpu) -> str | None:
    needed, has = CAPABILITIES.get(precision or "", (0, 0)), gpu.compute_capability
    words = "{} needs compute capability {}.{}".format(precision, *needed)
    if has is None:
        known = precision in ("fp32", "tf32", "fp16", "int8")
        return None if known else f"{words}, and this GPU's is not known"
    return None if has >= needed else "{}, and this GPU has {}.{}".format(words, *has)


def main_file(config: ModelConfig, home: Path, *usual: str) -> Path:
    """Find a model's file in its version's folder, by the config's name for it or a usual one."""
    names = [config.default_model_filename] if config.default_model_filename else usual
    for path in (home / name for name in names):
        if (path := path / "model.onnx" if path.is_dir() else path).is_file():
            return path
    raise BadInput(home / names[0], "this file is missing", "put the model there")
