# NVIDIA Dynamo's front end and one vLLM worker, which find each other through files. The worker
# opens ports on every address, so keep it behind a firewall or in a network namespace. To edit it,
# copy this file and name the copy in search_space.
backend: dynamo
max_batch_size: [32, 64, 128, 256, 512, 1024, 2048]
max_batched_tokens: [8192, 512, 1024, 2048, 4096, 16384, 32768]
memory_share: [0.9, 0.95]
servers:
  dynamo:
    commands:
      - [python3, -m, dynamo.frontend, --discovery-backend, file, --http-host, "{host}", --http-port, "{port}"]
      - [python3, -m, dynamo.vllm, --discovery-backend, file, --model, "{model}", --served-model-name, "{name}"]
    environment:
      DYN_FILE_KV: "{scratch}"
      DYN_TCP_RPC_HOST: "{host}"
      DYN_TCP_RESPONSE_STREAM_HOST: "{host}"
      VLLM_NO_USAGE_STATS: 1
      DO_NOT_TRACK: 1
    needs_whole_steps: true
    ready: /health # it passes early, and then a request is tried until it is answered
    version: [python3, -c, "import importlib.metadata as m; print(m.version('ai-dynamo'))"]
    help: [[python3, -m, dynamo.frontend, --help], [python3, -m, dynamo.vllm, --help]]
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
