# SmolLM2-135M-Instruct on llama.cpp, with llama-server on PATH. First write its GGUF file:
#   scripts/install.sh smollm2 && python scripts/prepare_smollm2.py
model: smollm2/SmolLM2-135M-Instruct-f16.gguf
target:
  ttft_p90_ms: 3000
  tpot_p90_ms: 600
workload:
  prompt_tokens: {min: 34, max: 42} # with the 30 of its chat template
  output_tokens: 8
quality:
  data: smollm2/prompts.jsonl
  metric: kl_divergence
  max_tokens: 16
  max_drop: 0.02
search_space:
  backend: llamacpp
  precision: [f16, q8_0, q4_0]
  max_batch_size: [1, 2, 4, 8] # its slots
server:
  protocol: openai
budget:
  minutes: 7.5
