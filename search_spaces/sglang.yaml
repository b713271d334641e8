# SGLang. To edit it, copy this file and name the copy in search_space.
backend: sglang
max_batch_size: [32, 64, 128, 256, 512, 1024, 2048]
max_batched_tokens: [8192, 512, 1024, 2048, 4096, 16384, 32768]
memory_share: [0.85, 0.92]
servers:
  sglang:
    commands: # recent versions also have `sglang serve`, and all have this
      - [python3, -m, sglang.launch_server, --model-path, "{model}", --served-model-name, "{name}",
         --host, "{host}", --port, "{port}", --enable-cache-report]
    # Some versions lose their fast all-reduce when GPUs are named by UUID.
    environment: {CUDA_DEVICE_ORDER: PCI_BUS_ID, CUDA_VISIBLE_DEVICES: "{gpu_numbers}"}
    ready: /health
    version: [python3, -c, "import importlib.metadata as m; print(m.version('sglang'))"]
    help: [[python3, -m, sglang.launch_server, --help]]
    image: lmsysorg/sglang
    knobs:
      precision:
        values:
          bf16: [--dtype, bfloat16]
          fp16: [--dtype, float16]
          fp8: [--quantization, fp8]
          mxfp8: [--quantization, mxfp8]
      kv_precision:
        values:
          auto: []
          fp8: [--kv-cache-dtype, fp8_e4m3] # it has no plain fp8
          fp8_e4m3: [--kv-cache-dtype, fp8_e4m3]
          fp8_e5m2: [--kv-cache-dtype, fp8_e5m2]
          nvfp4: [--kv-cache-dtype, nvfp4]
      max_batch_size: [--max-running-requests, "{value}"]
      max_batched_tokens: [--chunked-prefill-size, "{value}"]
      tensor_parallel: [--tp-size, "{value}"]
      prefix_caching:
        values: {"true": [], "false": [--disable-radix-cache]}
      context: [--context-length, "{value}"]
      memory_share: [--mem-fraction-static, "{value}"]
      # It comes after max_batched_tokens, whose flag it overrides.
      chunked_prefill:
        values: {"true": [], "false": [--chunked-prefill-size, -1]}
      pipeline_parallel: [--pp-size, "{value}"]
      data_parallel: [--dp-size, "{value}"]
      expert_parallel:
        values: {"true": [--ep-size, "{tensor_parallel}"], "false": []}
      speculation:
        values: {none: [], ngram: [--speculative-algorithm, NGRAM], mtp: [--speculative-algorithm, NEXTN]}
      # These are swept under `config`.
      mixed_chunk:
        values: {"true": [--enable-mixed-chunk], "false": []}
      schedule_policy: [--schedule-policy, "{value}"]
      schedule_conservativeness: [--schedule-conservativeness, "{value}"]
      attention_backend: [--attention-backend, "{value}"]
