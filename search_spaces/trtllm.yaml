# TensorRT-LLM's trtllm-serve. To edit it, copy this file and name the copy in search_space.
# It takes the weights' precision from the checkpoint: list quantized ones under `variants`.
backend: trtllm
max_batch_size: [32, 64, 128, 256, 512]
max_batched_tokens: [8192, 16384]
servers:
  trtllm:
    commands:
      - [trtllm-serve, "{model}", --host, "{host}", --port, "{port}", --no-telemetry]
    ready: /health
    version: [python3, -c, "import importlib.metadata as m; print(m.version('tensorrt_llm'))"]
    knobs:
      kv_precision:
        arguments: [--kv_cache_dtype, "{value}"]
        values: {auto: [], fp8: [], nvfp4: []}
      max_batch_size: [--max_batch_size, "{value}"]
      max_batched_tokens: [--max_num_tokens, "{value}"]
      tensor_parallel: [--tp_size, "{value}"]
      prefix_caching:
        arguments: [--config, "{folder}/options.yaml"]
        files:
          options.yaml: "kv_cache_config:\n  enable_block_reuse: {value}"
      context: [--max_seq_len, "{value}"]
      memory_share: [--free_gpu_memory_fraction, "{value}"]
