# SmolLM2-135M-Instruct on llama.cpp, with llama-server on PATH. First write its GGUF file:
#   scripts/install.sh smollm2 && python scripts/prepare_smollm2.py
model: smollm2/SmolLM2-135M-Instruct-f16.gguf
target:
  ttft_p90_ms: 3000
  tpot_p90_ms: 600
workload:
  prompt_tokens: {min: 4, max: 12}
  output_tokens: 8
quality:
  data: smollm2/prompts.jsonl # with no labels, so the score is agreement with f16's greedy text
  max_tokens: 8
  max_drop: 0.35
search_space:
  backend: llamacpp
  precision: [f16, q8_0, q4_0]
  max_batch_size: [1, 2, 4] # its slots
server:
  protocol: openai
budget:
  minutes: 18
