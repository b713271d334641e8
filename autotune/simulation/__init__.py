"""Simulates Triton's batcher to choose what to measure. It is never reported as a result."""
