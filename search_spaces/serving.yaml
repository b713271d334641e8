# The serving knobs alone. The model keeps its backend and its precision.
max_batch_size: [1, 2, 4, 8, 16, 32, 64]
queue_delay_us: {min: 0, max: 20000}
instance_count: [1, 2, 4]
