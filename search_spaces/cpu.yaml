# Each backend at every precision that a CPU may compute in. Those that this one cannot are left
# out. Naming this preset asks for lower precisions, with or without evaluation data.
device: cpu
backend: [onnxruntime, openvino, pytorch]
precision: [fp32, bf16, fp16, int8]
max_batch_size: [1, 2, 4, 8, 16, 32]
queue_delay_us: {min: 0, max: 20000}
instance_count: [1, 2]
trim_padding: [true, false]
