# all-MiniLM-L6-v2 as a classifier of 77 banking intents. First build its model and arrays:
#   python scripts/prepare_banking77.py FOLDER_WITH_TRAIN_AND_TEST_CSV
model: banking77/intents.onnx
target:
  p99_ms: 100
quality:
  data: banking77/test.npz
  labels: label
  metric: accuracy
  report: [f1, top_5]
  max_drop: 1%
calibration:
  data: banking77/calibration.npz
search_space: cpu
server:
  launch: embedded
budget:
  minutes: 8
