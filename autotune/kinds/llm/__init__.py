"""An LLM, whose requests are prompts that each take seconds, and whose server batches by itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Self

from autotune.errors import AutotuneError, BadInput
from autotune.export.folder import read_manifest
from autotune.hardware.nvml import choose_cards
from autotune.kinds.kind import DEPLOYED_NAME, ROOM_TO_QUEUE, FirstStudy, ModelKind, as_caveats
from autotune.kinds.llm.build import build_llm, llm_pbtxt
from autotune.kinds.llm.memory import Room
from autotune.kinds.llm.model import VLLM_BACKEND, LanguageModel, open_llm
from autotune.kinds.llm.servers import IN_TRITON, find_llm_server
from autotune.kinds.llm.space import fit_llm_space
from autotune.kinds.llm.workload import check_llm_keys, prompts_for, read_prompts, traced_lengths
from autotune.load.generating import triton_wire
from autotune.load.prompts import Prompts
from autotune.load.schedule import Pattern
from autotune.measure.bench import ServerBench
from autotune.measure.calibration import Idle
from autotune.measure.session import Load, Traits
from autotune.model.files import files_under, hashes
from autotune.model.source import EXPORT_FILES, Model
from autotune.quality.divergence import KL_DIVERGENCE, USUAL_BAR
from autotune.quality.metrics import named_metrics, needs_of
from autotune.quality.setup import make_judge
from autotune.records import MAIN, Caveat, Config, Run, Trial, Variant
from autotune.serving.openai import StartedOpenAi
from autotune.serving.process import run_command
from autotune.serving.server import ConfigFailed, FellBack, Folder, RequestRefused, Server
from autotune.study.arrays import Array
from autotune.study.lengths import Lengths
from autotune.study.presets import with_defaults
from autotune.study.recipe import Recipe
from autotune.study.space import SearchSpace
from autotune.study.spec import StudyFile
from autotune.variants.backend import Unbuildable
from autotune.variants.builder import Builder
from autotune.variants.cache import Built
from autotune.variants.launch import LAUNCH, Launch

USUAL_LENGTHS = Lengths(mean=512), Lengths(mean=128)  # tokens of a prompt, and of an answer
TOO_LONG_FIX = "shorten workload.prompt_tokens and output_tokens, or give the server more context"


@dataclass(frozen=True, kw_only=True)
class Llm(ModelKind):
    recipes: dict[str, Recipe]  # by backend
    models: dict[Variant, Model]  # as each backend is given it, and the user's variants
    prompt_tokens: Lengths | Array  # an array is a trace's
    output_tokens: Lengths | Array
    room: Room

    traits: ClassVar[Traits] = Traits(
        simulated=False,
        by_steps=True,
        warms_itself=True,
        lone_requests=(5, 5),
        ramp_rounds=1,
        flat_levels=2,
        scored_under_load=True,
        unjudged_rows=2,
        examples=2,
        knobs_change_answers=True,
    )
    adapt_wire = triton_wire

    @classmethod
    def claim(cls, file: StudyFile, open_for_triton: Callable[[], Model]) -> Model | None:
        if file.study.server.protocol == "openai":
            return open_llm(file.study.model, file.path.parent, file.place("model"))
        model = open_for_triton()
        values = {each.name: getattr(model, each.name) for each in fields(model)}
        return LanguageModel(**values) if model.backend == VLLM_BACKEND else None

    @classmethod
    def owns(cls, config: Config) -> bool:
        return config.continuous_batching

    @classmethod
    def prepare(cls, file: StudyFile, model: Model, pattern: Pattern) -> Self:
        check_llm_keys(file)
        study = file.study
        file = with_defaults(file, IN_TRITON) if model.backend == VLLM_BACKEND else file
        found = find_llm_server(file, model)
        models, recipes = found.models, found.recipes or {"openai": Recipe()}
        model = next(iter(models.values()))
        metrics = named_metrics(file)
        diverges = any(each and each.name == KL_DIVERGENCE for each in (metrics[0], *metrics[1]))
        data = read_prompts(file, model, needs_of(file, *metrics), diverges)
        asked = (file.study.search_space if found.recipes else None) or SearchSpace()
        site, is_real = found.server.site, data.workload.source != "generated"
        space, lacking, more = fit_llm_space(file, asked, recipes, models, site, is_real)
        if not space.by_variant:
            place = file.place("search_space.precision")
            raise BadInput(place, "no variant is left", "list one that a preset has")
        if "energy" in study.objectives and not space.baseline.on_gpu:
            cause = "energy is measured on a GPU alone"
            raise BadInput(file.place("objectives"), cause, "remove it")
        notes: list[str | Caveat] = [*found.notes, *more, *data.notes]
        if found.recipes and list(islice(space.configs(), 2)) in ([], [space.baseline]):
            words = "only the server's defaults will be measured: list knobs under search_space"
            notes.append(f"{words}, or take a preset's ranges with 'search_space: PRESET'")
        notes += (note for rows in (data.workload, data.evaluation) if rows for note in rows.notes)
        usual = traced_lengths(file) or USUAL_LENGTHS
        lengths: dict[str, Any] = {}
        for key, default in zip(("prompt_tokens", "output_tokens"), usual, strict=True):
            lengths[key] = (stated := getattr(study.workload, key)) or default
            is_used = key == "output_tokens" or data.workload.source == "generated"
            if is_used and not stated and isinstance(default, Lengths):
                notes.append(f"{key} is taken to be {default}: set workload.{key}")
        if study.quality is None:
            words = "quality is unchecked: set quality.data to check it"
            notes.append(Caveat(words=words, topic="quality"))
        judge = make_judge(file, model, data, metrics, of_texts=True)
        own = {variant: each for variant, each in models.items() if variant.name}
        mix = prompts_for(study, data, found.server, model, **lengths)
        tokens = mix.fewest_in_longest(), mix.fewest_in_usual()
        room = Room(space.baseline, models, recipes, site, *tokens)
        space = replace(space, obstacle=room.obstacle)
        shared = file, model, own, data, pattern, judge, found.server, found.launch, space
        left_out = (*found.left_out, *lacking)
        job = cls(
            *shared,
            left_out,
            as_caveats(*notes),
            recipes=recipes,
            models=models,
            room=room,
            **lengths,
        )
        if (spec := study.quality) and not (
            spec.has_labels or spec.metric or "max_drop" in spec.model_fields_set
        ):
            return replace(job, implied={"metric": KL_DIVERGENCE, "max_drop": USUAL_BAR})
        return job

    @classmethod
    def scratch_server(cls, file: StudyFile, model: Folder, config: Config) -> Server | None:
        if LAUNCH not in model.files:
            return None
        gpus = file.study.server.gpus if config.uses_gpu else ()
        cards, _ = choose_cards(gpus, "server.gpus", config.devices)
        return StartedOpenAi(file.study.server, {}, cards)

    @classmethod
    def export_warnings(cls, run: Run, trial: Trial, part: str) -> Iterator[str]:
        if trial.config.instance_count > 1:
            yield "its replicas were sent requests by turns, and not through the nginx that it has"
        if trial.artifact and not trial.artifact.files:
            yield "the weights are not in it: its command names them"

    def load(self) -> Load:
        lengths = self.prompt_tokens, self.output_tokens
        mix = prompts_for(self.study, self.data, self.server, self.model, *lengths)
        return replace(self._load(mix), cache_tokens=self.room.cache_tokens)

    def build(self, cache: Path, member: str, variant: Variant, timeout_s: float) -> Built:
        models = {(v.backend, v.name): model for v, model in self.models.items()}
        builder, backend = Builder(cache, self.server.site, run_command), variant.backend
        model, version = models[backend, variant.name], self.server.software.get(backend, "")
        return build_llm(builder, model, self.recipes[backend], variant, version, timeout_s)

    def deployed(self, bench: ServerBench, folder: Path) -> Config:
        # Its launch.json or its model.json serves it. The manifest only tells what config that is.
        try:
            config = Config.model_validate(read_manifest(folder)["measured"]["config"])
            files = {n: path for n, path in files_under(folder).items() if n not in EXPORT_FILES}
            if self.model.backend != VLLM_BACKEND:
                Launch.model_validate_json(files[LAUNCH].read_bytes())
        except (KeyError, OSError, ValueError):
            raise Unbuildable("it is not an export of an LLM") from None
        config, given = config.but(name=DEPLOYED_NAME), self.model.config
        built = Built(DEPLOYED_NAME, folder, hashes(files), (), given, partial(llm_pbtxt, given))
        bench.deployer.built[MAIN][config.variant] = built
        return config

    def first_study(self, lone: Idle) -> FirstStudy:
        target, ms = {"p99_ms": ROOM_TO_QUEUE * lone.latency_ms}, lone.medians
        if "tpot" in ms:
            target = {"ttft_p90_ms": ROOM_TO_QUEUE * ms["ttft"], "tpot_p90_ms": 3 * ms["tpot"]}
        workload = "workload:\n  prompt_tokens: 512\n  output_tokens: 128"
        quality = "quality:\n  data: eval.jsonl    # with: prompt"
        quality += f"\n  metric: {KL_DIVERGENCE}\n  max_drop: {USUAL_BAR}"
        return FirstStudy(target, 60, {"workload": workload, "quality": quality})

    def check_baseline(self, bench: ServerBench) -> None:
        # The first request is too short to show a context that is too small, or a cut answer.
        with bench.open(self.space.baseline) as session:
            mix = session.load.mix
            assert isinstance(mix, Prompts)
            mix.fit(session.counted)
            try:
                session.answers([mix.longest()], [1])
            except RequestRefused as error:
                is_cut, cause = "cut_answer" in error.causes, f"its longest request fails: {error}"
                fix = "use a server that takes ignore_eos" if is_cut else TOO_LONG_FIX
                raise BadInput(self.file.place("workload"), cause, fix) from None

    def baseline_notes(self, bench: ServerBench) -> list[Caveat]:
        mix = bench.deployer.load.mix
        assert isinstance(mix, Prompts)
        return [Caveat(words=words) for words in mix.notes()]

    def explain(self, error: ConfigFailed) -> AutotuneError | None:
        if isinstance(error, FellBack):
            cause = "the server puts nothing on the GPU"
            fix = "use its CUDA build, or 'device: cpu'"
            return AutotuneError(self.file.place("search_space.device"), cause, fix)
        if not isinstance(error, RequestRefused) or error.row is not None:
            return None
        fix = "check the model, server.endpoint, and that the server takes ignore_eos"
        fix = "give its key in server.headers" if "unauthorized" in error.causes else fix
        return AutotuneError(self.file.place("model"), f"its first request failed: {error}", fix)

    def token_conditions(self) -> dict[str, object]:
        prompt, output = (
            str(each) if isinstance(each, Lengths) else f"on average {each.mean():.0f}"
            for each in (self.prompt_tokens, self.output_tokens)
        )
        return {
            "prompt": prompt if self.data.workload.source == "generated" else None,
            "output": output,
            "shared_prefix": self.study.workload.shared_prefix or 0,
            "endpoint": self.study.server.endpoint if self.server.wire.name == "openai" else None,
        }

    @property
    def other_hashes(self) -> dict[str, str]:
        # The study's own model counts once, whichever servers there are for it.
        return {
            MAIN if m.source == self.model.source else v.label: m.hash if m.files else m.source
            for v, m in self.models.items()
        }
