# vLLM. To edit it, copy this file and name the copy in search_space.
backend: vllm
max_batch_size: [32, 64, 128, 256, 512, 1024, 2048]
max_batched_tokens: [8192, 512, 1024, 2048, 4096, 16384, 32768]
memory_share: [0.9, 0.95]
servers:
  vllm:
    commands:
      - [vllm, serve, "{model}", --served-model-name, "{name}", --host, "{host}", --port, "{port}",
         --enable-prompt-tokens-details]
    environment: {VLLM_NO_USAGE_STATS: 1, DO_NOT_TRACK: 1}
    ready: /health
    version: [vllm, --version]
    help: [[vllm, serve, --help=all]]
    needs_whole_steps: true
    image: vllm/vllm-openai
    knobs:
      precision:
        values:
          bf16: [--dtype, bfloat16]
          fp16: [--dtype, float16]
          fp32: [--dtype, float32]
          fp8: [--quantization, fp8] # which recent versions call fp8_per_tensor, with a warning
          fp8_per_tensor: [--quantization, fp8_per_tensor]
          fp8_per_block: [--quantization, fp8_per_block]
          fp8_per_channel: [--quantization, fp8_per_channel]
          mxfp4: [--quantization, mxfp4]
      kv_precision:
        arguments: [--kv-cache-dtype, "{value}"]
        values: {auto: [], fp8: [], fp8_e4m3: [], fp8_e5m2: [], nvfp4: [], int8_per_token_head: []}
      max_batch_size: [--max-num-seqs, "{value}"]
      max_batched_tokens: [--max-num-batched-tokens, "{value}"]
      chunked_prefill:
        values: {"true": [--enable-chunked-prefill], "false": [--no-enable-chunked-prefill]}
      prefix_caching:
        values: {"true": [--enable-prefix-caching], "false": [--no-enable-prefix-caching]}
      context: [--max-model-len, "{value}"]
      memory_share: [--gpu-memory-utilization, "{value}"]
      tensor_parallel: [--tensor-parallel-size, "{value}"]
      pipeline_parallel: [--pipeline-parallel-size, "{value}"]
      data_parallel: [--data-parallel-size, "{value}"]
      expert_parallel:
        values: {"true": [--enable-expert-parallel], "false": []}
      speculation:
        values:
          none: []
          ngram: [--speculative-config, '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}']
          mtp: [--speculative-config, '{"method": "mtp", "num_speculative_tokens": 1}']
      # These are swept under `config`.
      long_prefill_tokens: [--long-prefill-token-threshold, "{value}"]
      performance_mode: [--performance-mode, "{value}"]
      graph_batch_size: [--max-cudagraph-capture-size, "{value}"]
      attention_backend: [--attention-backend, "{value}"]
      async_scheduling:
        values: {"true": [--async-scheduling], "false": [--no-async-scheduling]}
