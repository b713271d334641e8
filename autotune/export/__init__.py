"""Writes a tuned model into a Triton model repository, or as an LLM's launch files."""
