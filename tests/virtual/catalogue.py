"""The virtual models of the tests and the benchmark.

MODELS and UNSEEN are sound, or fail in ways that a search can avoid. No threshold is tuned on
UNSEEN, which only the benchmark's last run may meet. FAULTY ones have faults that a soak must name.
"""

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
SOUND = {"fp32": Precision(), "fp16": Precision(1.6, -0.001), "int8": Precision(2.2, -0.004)}
CLOSE = {"fp32": Precision(), "fp16": Precision(1.6, -0.002), "int8": Precision(1.8, -0.002)}
# Either setting alone costs 10%, and the two together gain 46%.
FUSED, PACKED = {"parameters.fused": "1"}, {"parameters.packed": "1"}
TOGETHER = (Effect(FUSED, 0.9), Effect(PACKED, 0.9), Effect(FUSED | PACKED, 1.8))
SWITCHES = {"config": {path: [0, 1] for path in FUSED | PACKED}}
SIZES = [1, 2, 4, 8, 16, 32]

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
    "crashes": PLAIN.but(crash_at_batch=17, no_memory_at_instances=2),
    # Each batch takes as long as a full one, which the simulation does not allow for.
    "padded": PLAIN.but(
        stages={
            MAIN: Stage(
                base_ms=100,
                row_ms=0,
                effects=tuple(Effect({"max_batch_size": n}, 100 / (50 + 15 * n)) for n in SIZES),
            )
        }
    ).with_keys(search_space={"max_batch_size": SIZES, "instance_count": [1, 2, 4]}),
    "wide": PLAIN.with_keys(
        search_space={
            "max_batch_size": SIZES,
            "instance_count": [1, 2, 3],
            "queue_delay_us": [0, 20_000, 100_000],
        },
        objectives=["throughput", "quality", "memory"],
    ),
    "pipeline together": PIPELINE.but(
        stages=PIPELINE.stages | {"rank": replace(PIPELINE.stages["rank"], effects=TOGETHER)}
    ).with_keys(
        search_space={
            "max_batch_size": [1, 4, 16],
            "instance_count": [1, 2],
            "members": {"rank": SWITCHES},
        },
        budget={"minutes": 20},
    ),
    "gpu with precisions": PLAIN.but(
        stages={MAIN: Stage(base_ms=90, row_ms=5, lanes=1, given_batch=4, precisions=SOUND)},
        device="gpu",
    ).with_keys(search_space={"max_batch_size": [4, 16, 64], "instance_count": [1, 2, 4]}),
    "close variants": PLAIN.but(stages={MAIN: replace(STAGE, precisions=CLOSE)}),
}

TILED = {"parameters.tiled": "1"}
UNSEEN = {
    "three stages": PIPELINE.but(
        stages={
            "decode": Stage(base_ms=30, row_ms=2),
            "embed": Stage(base_ms=40, row_ms=12, lanes=2, precisions=SOUND),
            "score": Stage(base_ms=5, row_ms=4),
        }
    ).with_keys(budget={"minutes": 20}),
    "llm with a token budget": LLM.with_keys(
        workload={"prompt_tokens": 200, "output_tokens": {"mean": 24, "std": 6}},
        search_space={"max_batch_size": [2, 8, 32], "max_batched_tokens": [128, 2048]},
        budget={"minutes": 30},
    ),
    "three together": PLAIN.but(
        stages={
            MAIN: replace(
                STAGE,
                effects=(
                    *(Effect(each, 0.93) for each in (FUSED, PACKED, TILED)),
                    Effect(FUSED | TILED | {"parameters.packed": "0"}, 1.6),
                ),
            )
        }
    ).with_keys(search_space=SPACE | {"config": {p: [0, 1] for p in FUSED | PACKED | TILED}}),
    "bursty": PLAIN.but(noise=0.1).with_keys(
        workload={"arrivals": {"burstiness": 0.3}}, target={"p95_ms": 350}
    ),
    "slow when large": PLAIN.but(
        stages={
            MAIN: replace(STAGE, effects=(Effect({"max_batch_size": 32}, 0.7),), lanes=3),
        }
    ).with_keys(search_space=SPACE | {"instance_count": [1, 2, 3]}),
    "gpu with two streams": PLAIN.but(
        stages={MAIN: Stage(base_ms=45, row_ms=7, lanes=2, given_batch=4, precisions=SOUND)},
        device="gpu",
    ).with_keys(search_space={"max_batch_size": [4, 8, 32], "instance_count": [1, 2, 4]}),
    "tight target": PLAIN.but(stages={MAIN: Stage(base_ms=40, row_ms=9, given_batch=2)}).with_keys(
        target={"p99_ms": 280},
        search_space={"max_batch_size": [2, 4, 8, 16], "instance_count": [1, 2, 3]},
    ),
}

# LLM servers with 252 configs. Each knob's first value is its server's default.
SERVER = Stage(
    base_ms=24,
    row_ms=0.35,
    prompt_token_ms=0.12,
    context_token_ms=0.0004,
    cache_tokens=200_000,
    weight_share=0.4,
    given_batch=0,
    precisions={"fp16": Precision(), "fp8": Precision(1.35, -0.002), "int4": Precision(1.6, -0.04)},
)
SERVER_SPACE = {
    "max_batch_size": [4, 8, 16, 32, 64, 128, 256],
    "max_batched_tokens": [8192, 64, 128, 256, 512, 2048],
    "memory_share": [0.9, 0.95],
}


def _server(stage, target, prompt, output):
    return LLM.but(stages={MAIN: stage}, load_s=60).with_keys(
        target=target,
        workload={"prompt_tokens": prompt, "output_tokens": output},
        search_space=SERVER_SPACE,
        budget={"minutes": 240, "trials": 40},
    )


LONG, SHORT = {"mean": 1500, "std": 1000, "max": 6000}, {"mean": 40, "std": 15}
LLM_SERVERS = {
    "chat": _server(
        SERVER, {"ttft_p95_ms": 800, "tpot_p95_ms": 50}, {"mean": 400, "std": 300}, SHORT
    ),
    "smooth stream": _server(SERVER, {"ttft_p90_ms": 2000, "itl_p99_ms": 65}, LONG, SHORT),
    "documents": _server(SERVER, {"ttft_p90_ms": 4000, "tpot_p90_ms": 45}, LONG, SHORT),
    "quick reader": _server(
        replace(SERVER, row_ms=1.2), {"ttft_p90_ms": 3000, "tpot_p90_ms": 36}, 200, SHORT
    ),
    "small cache": _server(
        replace(SERVER, cache_tokens=30_000, weight_share=0.7),
        {"ttft_p90_ms": 1500, "itl_p95_ms": 80},
        {"min": 200, "max": 1200},
        {"min": 20, "max": 80},
    ),
}

FAULTY = {
    "stalls": PLAIN.but(stall_every_s=20, stall_ms=450),
    "decays": PLAIN.but(decay_per_minute=0.1),
    "leaks": PLAIN.but(leak_mb_per_minute=40),
    "rare errors": PLAIN.but(error_share=0.003, errors_from_batch=9),
}
