"""All that differs between a tensor model, a pipeline and an LLM."""
