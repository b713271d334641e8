# SGLang. To edit it, copy this file and name the copy in search_space.
backend: sglang
max_batch_size: [32, 64, 128, 256, 512]
max_batched_tokens: [8192, 2048, 16384]
servers:
  sglang:
    commands:
      - [python3, -m, sglang.launch_server, --model-path, "{model}", --served-model-name, "{name}",
         --host, "{host}", --port, "{port}", --enable-cache-report]
    ready: /health
    version: [python3, -c, "import importlib.metadata as m; print(m.version('sglang'))"]
    image: lmsysorg/sglang
    knobs:
      precision:
        values:
          bf16: [--dtype, bfloat16]
          fp16: [--dtype, float16]
          fp8: [--quantization, fp8]
      kv_precision:
        values:
          auto: []
          fp8: [--kv-cache-dtype, fp8_e4m3] # it has no plain fp8
          fp8_e4m3: [--kv-cache-dtype, fp8_e4m3]
          fp8_e5m2: [--kv-cache-dtype, fp8_e5m2]
      max_batch_size: [--max-running-requests, "{value}"]
      max_batched_tokens: [--chunked-prefill-size, "{value}"]
      tensor_parallel: [--tp-size, "{value}"]
      prefix_caching:
        values: {"true": [], "false": [--disable-radix-cache]}
      context: [--context-length, "{value}"]
      memory_share: [--mem-fraction-static, "{value}"]
