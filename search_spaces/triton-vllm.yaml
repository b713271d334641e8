# Triton's vLLM backend, for a model folder with a model.json. Each knob sets keys of that file. To
# edit it, copy this file and name the copy in search_space.
backend: triton-vllm
max_batch_size: [32, 64, 128, 256, 512, 1024, 2048]
max_batched_tokens: [8192, 512, 1024, 2048, 4096, 16384, 32768]
memory_share: [0.9, 0.95]
servers:
  triton-vllm:
    needs_whole_steps: true
    knobs:
      precision:
        values:
          bf16: {engine: {dtype: bfloat16}}
          fp16: {engine: {dtype: float16}}
          fp8: {engine: {quantization: fp8}}
          fp8_per_tensor: {engine: {quantization: fp8_per_tensor}}
      kv_precision:
        engine: {kv_cache_dtype: "{value}"}
        values: {auto: [], fp8: [], fp8_e4m3: [], fp8_e5m2: []}
      max_batch_size: {engine: {max_num_seqs: "{value}"}}
      max_batched_tokens: {engine: {max_num_batched_tokens: "{value}"}}
      prefix_caching: {engine: {enable_prefix_caching: "{value}"}}
      context: {engine: {max_model_len: "{value}"}}
      memory_share: {engine: {gpu_memory_utilization: "{value}"}}
      chunked_prefill: {engine: {enable_chunked_prefill: "{value}"}}
      speculation:
        values:
          none: []
          ngram:
            engine:
              speculative_config: '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}'
