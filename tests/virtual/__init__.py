"""The virtual bench: a run's real decisions, on a fake clock, against a simulated server.

    model.py      describes a model, its variants and its faults
    catalogue.py  the models that tests and benchmarks use
    queues.py     a dynamic batcher, and an LLM's continuous batching
    server.py     one loaded config: its queues, its faults and its machine's speed
    client.py     sends it open and closed loops, as the load generator would
    bench.py      the `Bench` and the clock
    space.py      a model's search space
    runs.py       `tune`, which gives a whole finished run
    truth.py      what a config can really carry

None of it uses `autotune.simulation`, so that a fault in one cannot hide in the other.
"""
