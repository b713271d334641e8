# What each key of a study means, by section. scripts/write_schema.py puts these in the schema.
Study:
  name: The study's name. By default the file's stem.
  model: A Triton model folder; an .onnx or .plan file; a checkpoint's folder, ORG/REPO or URL; a file of XGBoost, LightGBM or skops; or an LLM.
  target: The latency to keep to. Throughput is the most traffic that does.
  workload: The requests that are sent, and how they arrive.
  quality: The evaluation set, the metric, and how much worse a variant may be.
  calibration: The rows that calibrate static int8 and fp8.
  preprocess: How text, images or a table's columns become the model's inputs.
  variants: Variants of the model that you built, by name.
  members: The models that a BLS model calls, in place of those that its code names.
  shared_with: Other models that share the device, by the names that they are served under.
  search_space: What to try, inline, as a file, or as a preset's name. By default it is fitted to the model and the machine.
  objectives: What the front is Pareto-optimal in. By default throughput, quality and memory.
  pick: The objective that names the winner. By default throughput.
  constraints: Limits on memory. A config that takes more is infeasible.
  server: The server to tune on, and how to reach it.
  budget: How long a run may take.
  seed: Seeds the schedules, the order of rows, and Optuna.
  trust_remote_code: Lets a checkpoint run Python code of its own while it is converted.
  allow_pickle: Lets a model's file be unpickled, which can run any code.
Target:
  headroom: How far below a config's estimated limit its throughput is confirmed. By default 0.08.
  max_error_rate: The share of requests that may fail, such as 0.1%.
Workload:
  inputs: A file or a folder of requests. By default the evaluation rows, or else generated ones.
  arrivals: How requests arrive; poisson by default, constant, a burstiness or a trace.
  expected_rps: A load, in requests a second, for which to report the replicas needed.
  timeout_ms: A slower request is an error. By default 5000, or ten times the target.
  client_processes: The load generator's processes. By default as many as it takes, up to half the cores.
  repeats: The share of requests that a response cache could answer.
  sequence_by: The column that tells a sequence model's sequences apart. By default sequence_id.
  sequence_length: The steps of each sequence, where no column tells them apart.
  step_gap_ms: The time between the steps of a sequence. By default 50.
  prompt_tokens: The length of an LLM's generated prompts. By default 512.
  output_tokens: The length of an LLM's answers. By default 128.
  shared_prefix: The leading share of each prompt that an LLM's cache may have seen.
Arrivals:
  burstiness: The coefficient of variation of the gaps between requests; 0 is constant, and 1 Poisson.
  trace: A CSV file with the time at which each request arrived.
  column: The trace's column of arrival times.
Lengths:
  min: The fewest tokens.
  max: The most tokens. With min and no mean, lengths are uniform between them.
  mean: The mean of log-normal lengths, in tokens.
  std: Their standard deviation, in tokens.
QualitySpec:
  data: The evaluation set, as a file or a folder.
  labels: The column with the right answers. Without it, outputs are compared with the baseline's.
  output: The output that the metric reads. By default the first.
  metric: Such as accuracy, f1, roc_auc, rmse, cosine, ndcg@10, span_f1 or map; or FILE.py:FUNCTION.
  higher_is_better: Set it to false where your own function returns an error.
  report: Further metrics, which are shown and not gated.
  max_drop: How much worse the score may be, in the metric's units or as a share. By default 1%.
  classes: The names of the classes in the model's order, or a file with one on each line.
  slice_by: A column, such as a language, whose values each get a score and a verdict.
  hold_slices: Makes a variant's verdict that of its worst slice.
  max_tokens: The most tokens of an LLM's answer while it is scored.
  min_score: The worst score that will do, for the baseline too.
  min_rows: How many rows of a larger set score every variant. By default 5000.
  group_by: A column whose value joins rows that belong together, such as a query or a user.
  ignore_outputs: Outputs that need not stay near the baseline's.
  pooling: How token vectors are pooled for scoring; mean, max, cls or last.
  normalize: Whether similarity is the cosine, as by default, or the dot product.
  pairs: Two columns of text, each embedded by itself, whose similarity is scored.
  corpus: The documents that the rows are queries of.
  corpus_id: The corpus's column that labels name.
  corpus_text: The corpus's column to embed.
  qrels: A file of each query's relevant documents, in BEIR's or TREC's format.
  annotations: A COCO file with each image's boxes.
  detection: Where a detector's outputs hold its boxes, and how they are written.
Detection:
  boxes: The output with the boxes. By default the judged output.
  scores: An output with a score for each box, or for each box and class.
  classes: An output with each box's class.
  count: An output with the number of boxes that are not padding.
  format: The order of a box's four numbers; xyxy by default, yxyx, xywh or cxcywh.
  units: Pixels of the model's input by default; image for the original's, or share for 0 to 1.
  min_confidence: The score at which a box counts as found. By default 0.25.
Calibration:
  data: A file or a folder of rows. By default up to 128 evaluation rows are held out.
PreprocessSpec:
  function: FILE.py:FUNCTION, which gets each row as a dict and returns the inputs by name.
  tokenizer: A Hugging Face repository, or a tokenizer's file or folder. By default a checkpoint's own.
  text: The column to tokenize, or two for a pair.
  max_tokens: Longer texts are cut. By default a checkpoint's own limit, or 512.
  image_mean: Subtracted from an image's values of 0 to 1; one number, or one for each channel.
  image_std: Divides an image's values, after the mean is subtracted.
  columns: The columns that make up the model's input, in its order.
  serve: Tunes and exports an ensemble that takes raw text or images, and answers with a label and a score.
OwnVariant:
  model: Anything that the study's model can be, or a .pt or .pt2 file, with the same inputs and outputs.
  precision: Its precision, which is only a label.
Neighbour:
  model: The model, as for the study's own.
  target: The latency that it must keep to.
  share: Its share of all the requests, such as 30%.
  inputs: A file or a folder of its requests. By default they are generated.
Constraints:
  gpu_memory_mb: The most GPU memory that a config may take, in MB.
  host_memory_mb: The most host memory that a config may take, in MB.
Budget:
  minutes: How long the search and its proofs may take. By default 10.
  trials: The most configs to measure. By default 40.
  build_minutes: How long builds may take, apart from the rest. By default 30.
  soak_seconds: How long the winner must hold its throughput. By default 60, or a quarter of the budget if less.
  rounds: The most rounds in which the finalists are compared. By default 5.
ServerSpec:
  launch: How the server is started. By default the best that is at hand.
  protocol: How requests are sent. By default http; openai is for an LLM server.
  endpoint: An LLM server's endpoint. By default chat.
  load_timeout_s: The time allowed for a load, and for each answer in warm-up and scoring.
  gpus: The GPUs that a run may take one of, or none. By default all that are visible.
  price_per_hour: The device's price, in any currency, which gives the cost of a million requests.
  backend_config: Values for Triton's --backend-config, each as BACKEND,KEY=VALUE.
  binary: The path of an installed tritonserver.
  backend_directory: The folder of an installed Triton's backends.
  trtexec: The path of the trtexec of the server's own TensorRT.
  image: The Docker image to start. By default the newest that has been pulled.
  url: The HTTP address of a running server to attach to.
  grpc_url: That server's gRPC address.
  metrics_url: The address of that server's Prometheus metrics.
  headers: Sent with each call. ${NAME} stands for an environment variable.
  ca_file: A PEM file of the authorities to trust.
  cert_file: A PEM file of the client's certificate, for mutual TLS.
  key_file: A PEM file of the client's key, for mutual TLS.
  backends: The backends that an attached server has. By default each is tried.
  transport: How tensors reach the server under load. Its clients must then do the same.
  http_threads: The threads of Triton's HTTP front end.
  pinned_memory_mb: The size of Triton's pool of pinned memory, in MB.
  allow_shared: Tunes an attached server although it has traffic.
Knobs: &knobs
  max_batch_size: The batch limits to try; for an LLM, its concurrent sequences.
  queue_delay_us: How long the batcher may wait to fill a batch, in microseconds.
  instance_count: The numbers of instances to try; for an LLM, of replicas.
  threads_per_instance: Each instance's threads on the CPU. By default the cores are divided among the instances.
  cuda_graphs: Whether TensorRT, or PyTorch in the runner, replays CUDA graphs.
  preferred_batch_size: The batcher's preferred sizes. Each value is a list.
  max_queue_size: The most requests that may wait; 0 is no limit.
  queue_timeout_us: How long a request may wait, in microseconds; 0 is no limit.
  pad_batches: Whether the runner merges requests of different lengths, by padding them.
  trim_padding: Whether the runner cuts each batch to its longest row, where requests come padded.
  mixed_precision: Whether a variant that fails its bar is tried with its worst layers in floats. By default it is, if there are calibration rows.
  compiled: Whether PyTorch variants are compiled by Inductor. By default both are tried on a GPU.
  response_cache: Whether repeated requests are answered from a cache. It needs workload.repeats.
  rate_limiter: Whether the models on a shared device take turns.
  priority: With the rate limiter, a model at 4 gets a quarter of the turns of one at 1.
  kv_precision: The precisions of an LLM's KV cache, by its preset's names.
  max_batched_tokens: The most tokens in one step of an LLM server.
  tensor_parallel: The GPUs over which each layer of an LLM is split.
  pipeline_parallel: The stages into which an LLM's layers are split, each on GPUs of its own.
  data_parallel: The copies of an LLM within one server, each on GPUs of its own.
  expert_parallel: Whether an LLM's experts are shared out among the GPUs that it has anyway.
  memory_share: The shares of a GPU's memory that an LLM server may take.
  context: The most tokens that an LLM server allows a request, with its answer.
  chunked_prefill: Whether an LLM server may read a prompt over several steps.
  speculation: The ways of speculative decoding, by the preset's names. It needs real prompts.
  prefix_caching: Whether an LLM server reuses what it computed for a prompt's beginning.
  precision: The precisions to try.
  quantization: The kinds of int8 to try on the CPU. By default both.
  device: The devices to try. By default the baseline's.
  provider: ONNX Runtime's execution providers to try on a GPU.
  config: Any other field of config.pbtxt by its path, or any other knob of an LLM's preset, with its values.
ModelSpace: &model
  <<: *knobs
  backend: The backends to try, or LLM servers' presets.
  backends: Knobs for one backend, by its name.
SearchSpace:
  <<: *model
  members: Knobs for one of several models, by its name.
  servers: How to start each LLM server, and how to set its knobs, by its name.
Recipe:
  commands: The server's commands, each a list of arguments. All start together.
  environment: Variables for the server, beside autotune's own.
  ready: A path that answers 200 once the server is ready. By default /health.
  stop: A command to run afterwards, however autotune ends.
  version: A command that prints the server's version.
  help: For each of the commands, one that lists its flags.
  memory_share_of: Whether memory_share is of the whole device, or of what the weights leave free.
  context_of: Whether context is of each request, or is shared by all the slots.
  needs_whole_steps: Whether it refuses a max_batched_tokens under max_batch_size, or without chunked prefill under the context.
  forcing: More fields for a request of forced length, as JSON text.
  image: The image for the exported Compose file.
  model: This server's own form of the model.
  devices: The devices that it runs on. By default gpu.
  knobs: What setting each knob adds to the launch, by the knob's name.
Effect: &effect
  arguments: Added to the server's last command, or in the place of {knobs}.
  environment: Variables that are added to the server's.
  files: Files that are written for the server, by name.
  engine: Keys of model.json, for Triton's vLLM backend.
  build: For a precision, the command that makes {output} from {model}.
Knob:
  <<: *effect
  values: The values that the knob takes, each with an effect of its own.
  default: The value of tuned configs, where the study lists none.
Range:
  min: The lowest value to try.
  max: The highest value to try.
