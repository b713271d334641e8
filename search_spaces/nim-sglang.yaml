# An NVIDIA NIM 2.x whose engine is SGLang. The notes in nim.yaml hold for it too. To edit it, copy
# this file and name the copy in search_space.
backend: nim-sglang
max_batch_size: [32, 64, 128, 256, 512, 1024, 2048]
max_batched_tokens: [8192, 512, 1024, 2048, 4096, 16384, 32768]
memory_share: [0.85, 0.92]
servers:
  nim-sglang:
    commands:
      - [docker, run, --rm, --pull=never, "--name={id}", '--gpus="device={gpus}"', --shm-size=16g,
         "--publish={host}:{port}:8000", --env=NGC_API_KEY, --env=NIM_MODEL_PROFILE,
         --env=NIM_TENSOR_PARALLEL_SIZE, --env=NIM_PIPELINE_PARALLEL_SIZE,
         --env=NIM_PASSTHROUGH_ARGS, --env=NIM_TELEMETRY_MODE, --env=VLLM_NO_USAGE_STATS, "{model}"]
    stop: [docker, rm, --force, "{id}"]
    environment: {NIM_TELEMETRY_MODE: 0, VLLM_NO_USAGE_STATS: 1}
    ready: /v1/health/ready
    knobs:
      profile: {environment: {NIM_MODEL_PROFILE: "{value}"}}
      tensor_parallel: {environment: {NIM_TENSOR_PARALLEL_SIZE: "{value}"}}
      pipeline_parallel: {environment: {NIM_PIPELINE_PARALLEL_SIZE: "{value}"}}
      data_parallel: {environment: {NIM_PASSTHROUGH_ARGS: "--dp-size {value}"}}
      expert_parallel:
        values:
          "true": {environment: {NIM_PASSTHROUGH_ARGS: "--ep-size {tensor_parallel}"}}
          "false": []
      speculation:
        values:
          none: []
          ngram: {environment: {NIM_PASSTHROUGH_ARGS: "--speculative-algorithm NGRAM"}}
      kv_precision:
        values:
          auto: []
          fp8: {environment: {NIM_PASSTHROUGH_ARGS: --kv-cache-dtype fp8_e4m3}}
      max_batch_size: {environment: {NIM_PASSTHROUGH_ARGS: "--max-running-requests {value}"}}
      max_batched_tokens: {environment: {NIM_PASSTHROUGH_ARGS: "--chunked-prefill-size {value}"}}
      context: {environment: {NIM_PASSTHROUGH_ARGS: "--context-length {value}"}}
      memory_share: {environment: {NIM_PASSTHROUGH_ARGS: "--mem-fraction-static {value}"}}
      chunked_prefill:
        values:
          "true": []
          "false": {environment: {NIM_PASSTHROUGH_ARGS: "--chunked-prefill-size -1"}}
      prefix_caching:
        values:
          "true": []
          "false": {environment: {NIM_PASSTHROUGH_ARGS: "--disable-radix-cache"}}
