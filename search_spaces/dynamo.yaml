# NVIDIA Dynamo's front end and one vLLM worker, which find each other through files. To edit it,
# copy this file and name the copy in search_space.
backend: dynamo
max_batch_size: [32, 64, 128, 256, 512]
max_batched_tokens: [8192, 2048, 16384]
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
    ready: /health # it passes early, and then a request is tried until it is answered
    version: [python3, -c, "import importlib.metadata as m; print(m.version('ai-dynamo'))"]
    forcing: '{"nvext": {"ignore_eos": true}}'
    knobs:
      precision:
        values:
          bf16: [--dtype, bfloat16]
          fp16: [--dtype, float16]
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
