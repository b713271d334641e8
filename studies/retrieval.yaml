# all-MiniLM-L6-v2 finds earlier questions of a query's own intent. First write its data:
#   python scripts/prepare_tasks.py BANKING77_FOLDER CONLL_FILE
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
target:
  p99_ms: 100
preprocess:
  tokenizer: Xenova/all-MiniLM-L6-v2
quality:
  data: tasks/queries.csv
  labels: category
  corpus: tasks/corpus.csv
  corpus_id: category
  pooling: mean
  metric: ndcg@10
  report: [recall@10, mrr@10]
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
