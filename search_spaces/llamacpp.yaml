# llama.cpp's server, for a GGUF file. To edit it, copy this file and name the copy in search_space.
backend: llamacpp
max_batch_size: [1, 2, 4, 8, 16, 32]
servers:
  llamacpp:
    commands:
      - [llama-server, --model, "{model}", --alias, "{name}", --host, "{host}", --port, "{port}",
         --threads, "{threads}", --offline,
         # Or it keeps each prompt's state in the host's memory, which would grow all through a run.
         --cache-ram, 0]
    ready: /health
    version: [llama-server, --version]
    help: [[llama-server, --help]]
    devices: [cpu, gpu]
    context_of: slots
    knobs:
      precision:
        build: [llama-quantize, "{model}", "{output}", "{value}"]
        values: {f16: [], bf16: [], q8_0: [], q6_k: [], q5_k_m: [], q5_0: [], q4_k_m: [], q4_0: []}
      kv_precision:
        arguments: [--cache-type-k, "{value}", --cache-type-v, "{value}"]
        values: {f32: [], f16: [], bf16: [], q8_0: [], q5_0: [], q4_0: []}
      # Its slots. They share one context, of which a long request may take more than its part.
      max_batch_size: [--parallel, "{value}", --kv-unified]
      max_batched_tokens: [--batch-size, "{value}", --ubatch-size, "{value}"]
      tensor_parallel: [--split-mode, row]
      prefix_caching:
        values: {"true": [--cache-prompt], "false": [--no-cache-prompt]}
      context: [--ctx-size, "{value}"] # of all its slots together
      speculation:
        values: {none: [], ngram: [--spec-type, ngram-simple], mtp: [--spec-type, draft-mtp]}
