# An NVIDIA NIM 2.x whose engine is vLLM. The image's --dry-run prints its engine, and the preset
# nim-sglang is for the other. `model` is the image, which you have pulled, and NGC_API_KEY comes
# from your environment. To edit it, copy this file and name the copy in search_space.
#
# The weights' precision goes with a profile. Sweep those that the image's list-model-profiles
# prints, as `config: {profile: [...]}`. NIM_PASSTHROUGH_ARGS may replace an image's own default
# arguments: if it has any, put them in `environment`. Add a --volume for /opt/nim/.cache, or each
# start downloads the weights.
backend: nim
max_batch_size: [32, 64, 128, 256, 512, 1024, 2048]
max_batched_tokens: [8192, 512, 1024, 2048, 4096, 16384, 32768]
memory_share: [0.9, 0.95]
servers:
  nim:
    commands:
      - [docker, run, --rm, --pull=never, "--name={id}", '--gpus="device={gpus}"', --shm-size=16g,
         "--publish={host}:{port}:8000", --env=NGC_API_KEY, --env=NIM_MODEL_PROFILE,
         --env=NIM_TENSOR_PARALLEL_SIZE, --env=NIM_PIPELINE_PARALLEL_SIZE,
         --env=NIM_PASSTHROUGH_ARGS, --env=NIM_TELEMETRY_MODE, --env=VLLM_NO_USAGE_STATS, "{model}"]
    stop: [docker, rm, --force, "{id}"]
    environment: {NIM_TELEMETRY_MODE: 0, VLLM_NO_USAGE_STATS: 1}
    ready: /v1/health/ready
    needs_whole_steps: true
    knobs:
      profile: {environment: {NIM_MODEL_PROFILE: "{value}"}}
      tensor_parallel: {environment: {NIM_TENSOR_PARALLEL_SIZE: "{value}"}}
      pipeline_parallel: {environment: {NIM_PIPELINE_PARALLEL_SIZE: "{value}"}}
      data_parallel: {environment: {NIM_PASSTHROUGH_ARGS: "--data-parallel-size {value}"}}
      expert_parallel:
        values:
          "true": {environment: {NIM_PASSTHROUGH_ARGS: "--enable-expert-parallel"}}
          "false": []
      kv_precision:
        values:
          auto: []
          fp8: {environment: {NIM_PASSTHROUGH_ARGS: --kv-cache-dtype fp8}}
      max_batch_size: {environment: {NIM_PASSTHROUGH_ARGS: "--max-num-seqs {value}"}}
      max_batched_tokens: {environment: {NIM_PASSTHROUGH_ARGS: "--max-num-batched-tokens {value}"}}
      context: {environment: {NIM_PASSTHROUGH_ARGS: "--max-model-len {value}"}}
      memory_share: {environment: {NIM_PASSTHROUGH_ARGS: "--gpu-memory-utilization {value}"}}
      chunked_prefill:
        values:
          "true": {environment: {NIM_PASSTHROUGH_ARGS: "--enable-chunked-prefill"}}
          "false": {environment: {NIM_PASSTHROUGH_ARGS: "--no-enable-chunked-prefill"}}
      prefix_caching:
        values:
          "true": {environment: {NIM_PASSTHROUGH_ARGS: "--enable-prefix-caching"}}
          "false": {environment: {NIM_PASSTHROUGH_ARGS: "--no-enable-prefix-caching"}}
