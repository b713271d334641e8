"""The virtual models of the tests and the benchmark: each kind, and then one fault at a time."""

from dataclasses import replace

from autotune.records import MAIN
from tests.virtual.model import Effect, Precision, Stage, VirtualModel

STAGE = Stage(base_ms=60, row_ms=6, given_batch=8)
SPACE = {"max_batch_size": [4, 8, 16, 32], "instance_count": [1, 2]}
PLAIN = VirtualModel(
    {MAIN: STAGE},
    {"target": {"p99_ms": 500}, "search_space": SPACE, "objectives": ["throughput", "quality"]},
    noise=0.05,
    first_calls=2,
    first_call_ms=1000,
)
PIPELINE = PLAIN.but(
    stages={"encode": Stage(base_ms=10, row_ms=5), "rank": replace(STAGE, given_batch=1)}
).with_keys(
    target={"p99_ms": 600}, search_space={"max_batch_size": [1, 4, 16], "instance_count": [1, 2]}
)
LLM = VirtualModel(
    {
        MAIN: Stage(
            base_ms=20,
            row_ms=1.5,
            prompt_token_ms=0.2,
            given_batch=0,  # the server's default
            precisions={"fp16": Precision(), "fp8": Precision(1.5, -0.002)},
        )
    },
    {
        "target": {"ttft_p90_ms": 500, "tpot_p90_ms": 50},
        "workload": {"prompt_tokens": 64, "output_tokens": {"mean": 32, "std": 8}},
        "search_space": {"max_batch_size": [4, 16, 64]},
        "objectives": ["throughput", "quality"],
        "budget": {"minutes": 20},
    },
    is_llm=True,
    noise=0.05,
    load_s=20,
)

PRECISIONS = {
    "fp32": Precision(),
    "fp16": Precision(1.5, -0.001, build_s=30),
    "int8": Precision(3, -0.05, build_s=60),
    "fp8": Precision(4, build_s=10, builds=False),
}
# Either setting alone costs 10%, and the two together gain 46%.
FUSED, PACKED = {"parameters.fused": "1"}, {"parameters.packed": "1"}
TOGETHER = (Effect(FUSED, 0.9), Effect(PACKED, 0.9), Effect(FUSED | PACKED, 1.8))
SWITCHES = {"config": {path: [0, 1] for path in FUSED | PACKED}}

MODELS = {
    "plain": PLAIN,
    "pipeline": PIPELINE,
    "llm": LLM,
    "gpu": PLAIN.but(stages={MAIN: replace(STAGE, lanes=1)}, device="gpu"),
    "crowded": PLAIN.but(stages={MAIN: replace(STAGE, lanes=2)}).with_keys(
        search_space=SPACE | {"instance_count": [1, 2, 4]}
    ),
    "variants": PLAIN.but(stages={MAIN: replace(STAGE, precisions=PRECISIONS)}),
    "together": PLAIN.but(stages={MAIN: replace(STAGE, effects=TOGETHER)}).with_keys(
        search_space=SPACE | SWITCHES
    ),
    "noisy": PLAIN.but(noise=0.3),
    "drifting": PLAIN.but(drift=0.1),
    "drifting pipeline": PIPELINE.but(drift=0.1),
    "drifting llm": LLM.but(drift=0.1),
    "stalls": PLAIN.but(stall_every_s=40, stall_ms=600),
    "decays": PLAIN.but(decay_per_minute=0.03, leak_mb_per_minute=20),
    "rare errors": PLAIN.but(error_share=0.003, errors_from_batch=8),
    "crashes": PLAIN.but(crash_at_batch=17, no_memory_at_instances=2),
}
