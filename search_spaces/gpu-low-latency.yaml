# For targets of a few milliseconds: small batches that hardly wait, and CUDA graphs first, since
# launching kernels is then much of a batch's time. It asks for lower precisions, as `gpu` does.
device: gpu
backend: [tensorrt, onnxruntime, pytorch]
precision: [fp32, fp16, int8, fp8]
max_batch_size: [1, 2, 4, 8]
queue_delay_us: [0, 50, 100, 250, 500]
instance_count: [1, 2, 4]
backends:
  tensorrt: {cuda_graphs: [true, false]}
