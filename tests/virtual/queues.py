"""Two ways to serve a list of arrivals. Both are pure, and all times are in seconds.

`finish(start, ms, call)` says when the work ends that takes so long on a sound, steady machine.
"""

from collections import deque
from heapq import heappop, heappush, heapreplace


def dynamic_batches(arrivals, stage, part, finish):
    """Return the start, the end and the size of each batch that Triton's batcher would form."""
    largest, count, first, batches = part.largest_batch, len(arrivals), 0, []
    delay_s = part.queue_delay_us / 1e6
    instances, lanes = [0.0] * part.instance_count, [0.0] * stage.lanes
    while first < count:
        ready, last = arrivals[first] + delay_s, first + largest - 1
        if last < count and arrivals[last] < ready:
            ready = arrivals[last]
        start, following = max(ready, instances[0]), first + 1
        while following < count and following <= last and arrivals[following] <= start:
            following += 1
        size = following - first
        end = finish(max(start, lanes[0]), stage.base_ms + stage.row_ms * size, len(batches))
        heapreplace(instances, end)
        heapreplace(lanes, end)
        batches.append((start, end, size))
        first = following
    return batches


def continuous_batches(arrivals, lengths, stage, part, finish):
    """Return the start, the end and the size of each decoding step, and each request's first step.

    `lengths` has each request's prompt and output tokens. A step reads the prompts that it admits,
    and gives one token to each running request.
    """
    waiting, last_steps, steps, first_steps = deque(zip(arrivals, lengths, strict=True)), [], [], []
    slots, most_tokens, now = part.batch_rows, part.max_batched_tokens or 2**31, 0.0
    while waiting or last_steps:
        if not last_steps:
            now = max(now, waiting[0][0])
        step, read = len(steps), 0
        while waiting and waiting[0][0] <= now and len(last_steps) < slots and read < most_tokens:
            _, (prompt, output) = waiting.popleft()
            read += prompt
            first_steps.append(step)
            heappush(last_steps, step + output - 1)
        size = len(last_steps)
        end = finish(now, stage.base_ms + stage.row_ms * size + stage.prompt_token_ms * read, step)
        steps.append((now, end, size))
        while last_steps and last_steps[0] == step:
            heappop(last_steps)
        now = end
    return steps, first_steps
