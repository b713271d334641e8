# vLLM. To edit it, copy this file and name the copy in search_space.
backend: vllm
max_batch_size: [32, 64, 128, 256, 512]
max_batched_tokens: [8192, 2048, 16384]
servers:
  vllm:
    commands:
      - [vllm, serve, "{model}", --served-model-name, "{name}", --host, "{host}", --port, "{port}",
         --enable-prompt-tokens-details]
    environment: {VLLM_NO_USAGE_STATS: 1, DO_NOT_TRACK: 1}
    ready: /health
    version: [vllm, --version]
    image: vllm/vllm-openai
    knobs:
      precision:
        values:
          bf16: [--dtype, bfloat16]
          fp16: [--dtype, float16]
          fp32: [--dtype, float32]
          fp8: [--quantization, fp8]
      kv_precision:
        arguments: [--kv-cache-dtype, "{value}"]
        values: {auto: [], fp8: [], fp8_e4m3: [], fp8_e5m2: []}
      max_batch_size: [--max-num-seqs, "{value}"]
      max_batched_tokens: [--max-num-batched-tokens, "{value}"]
      tensor_parallel: [--tensor-parallel-size, "{value}"]
      prefix_caching:
        values: {"true": [--enable-prefix-caching], "false": [--no-enable-prefix-caching]}
      context: [--max-model-len, "{value}"]
      memory_share: [--gpu-memory-utilization, "{value}"]
