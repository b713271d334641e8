# The most traffic on one GPU. Backends that the server lacks, and precisions that the GPU lacks,
# are left out. Naming this preset asks for lower precisions, with or without evaluation data.
device: gpu
backend: [tensorrt, onnxruntime, pytorch]
precision: [fp32, tf32, fp16, bf16, int8, fp8]
max_batch_size: [1, 2, 4, 8, 16, 32, 64, 128]
queue_delay_us: {min: 0, max: 10000}
instance_count: [1, 2, 3, 4]
trim_padding: [true, false]
compiled: [false, true]
backends:
  tensorrt: {cuda_graphs: [false, true]}
  pytorch: {cuda_graphs: [false, true]}
