# ms-marco-MiniLM-L6-v2 puts five questions in order for each query. First write its data:
#   python scripts/prepare_tasks.py BANKING77_FOLDER CONLL_FILE
model: cross-encoder/ms-marco-MiniLM-L6-v2
target:
  p99_ms: 150
preprocess:
  text: [query, passage]
quality:
  data: tasks/candidates.csv
  labels: relevant
  group_by: query
  metric: ndcg@3
  report: [mrr@3]
search_space:
  precision: [fp32, int8]
  quantization: dynamic
  max_batch_size: [1, 4, 16]
  instance_count: [1, 2]
  pad_batches: [true, false]
server:
  launch: embedded
budget:
  minutes: 5
