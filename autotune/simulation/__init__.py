"""A model of Triton's batcher. It chooses what to measure, and is never reported as a result."""
