# bert-base-NER finds the names in sentences. First write its data:
#   python scripts/prepare_tasks.py BANKING77_FOLDER CONLL_FILE
model: dslim/bert-base-NER
target:
  p90_ms: 600
preprocess:
  text: tokens
quality:
  data: tasks/sentences.jsonl
  labels: tags
  metric: span_f1
  max_drop: 2%
search_space:
  precision: [fp32, int8]
  quantization: dynamic
  max_batch_size: [1, 4, 16]
  instance_count: [1, 2]
  pad_batches: [true, false]
server:
  launch: embedded
budget:
  minutes: 8
