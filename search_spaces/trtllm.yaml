# TensorRT-LLM's trtllm-serve. To edit it, copy this file and name the copy in search_space.
# It takes the weights' precision from the checkpoint: list quantized ones under `variants`.
# What its stable release has no flag for goes into a file of options.
backend: trtllm
max_batch_size: [32, 64, 128, 256, 512, 1024, 2048, 4096]
max_batched_tokens: [8192, 512, 1024, 2048, 4096, 16384, 32768]
memory_share: [0.9, 0.95]
servers:
  trtllm:
    commands:
      - [trtllm-serve, "{model}", --host, "{host}", --port, "{port}"]
    environment: {TRTLLM_NO_USAGE_STATS: 1}
    ready: /health
    version: [python3, -c, "import importlib.metadata as m; print(m.version('tensorrt_llm'))"]
    help: [[trtllm-serve, serve, --help]]
    memory_share_of: free
    knobs:
      kv_precision:
        arguments: &options [--extra_llm_api_options, "{folder}/options.yaml"]
        files: {options.yaml: "kv_cache_config:\n  dtype: {value}"}
        values: {auto: [], fp8: [], nvfp4: []}
      max_batch_size: [--max_batch_size, "{value}"]
      max_batched_tokens: [--max_num_tokens, "{value}"]
      # The other servers have it on. Without it, max_batched_tokens bounds a prompt's length.
      chunked_prefill:
        default: "true"
        values: {"true": [--enable_chunked_prefill], "false": []}
      prefix_caching:
        arguments: *options
        files: {options.yaml: "kv_cache_config:\n  enable_block_reuse: {value}"}
      context: [--max_seq_len, "{value}"]
      memory_share:
        arguments: *options
        files: {options.yaml: "kv_cache_config:\n  free_gpu_memory_fraction: {value}"}
      tensor_parallel: [--tp_size, "{value}"]
      pipeline_parallel: [--pp_size, "{value}"]
      expert_parallel:
        values: {"true": [--ep_size, "{tensor_parallel}"], "false": []}
      speculation:
        values:
          none: []
          ngram:
            arguments: *options
            files:
              options.yaml: |
                disable_overlap_scheduler: true
                speculative_config:
                  decoding_type: NGram
                  max_draft_len: 3
                  max_matching_ngram_size: 4
      # These are swept under `config`. Its data parallelism is of attention, on the same GPUs.
      attention_data_parallel:
        arguments: *options
        files: {options.yaml: "enable_attention_dp: {value}"}
      postprocess_workers: [--num_postprocess_workers, "{value}"]
