# ResNet-50 on one GPU, over TensorRT and ONNX Runtime. First build its model and arrays:
#   python scripts/prepare_resnet50.py FOLDER_OF_PHOTOGRAPHS
model: resnet50/resnet50.onnx
target:
  p99_ms: 25
quality:
  data: resnet50/eval.npz
  metric: agreement           # the share of photographs that get the original's class
  max_drop: 3%
calibration:
  data: resnet50/calibration.npz
search_space: gpu
objectives: [throughput, quality, memory, energy]
budget:
  minutes: 15
