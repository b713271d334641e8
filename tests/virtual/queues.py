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


def paged_batches(arrivals, lengths, stage, part, finish):
    """Do as `continuous_batches`, for a server with chunked prefill and a KV cache of limited size.

    It has what the search's prior leaves out: attention costs more as contexts grow, a batch is
    padded to a captured size, the first prompt tokens of a step are free, and the cache is granted
    as it fills. Nothing is let in while it is nearly full.
    """
    weights = stage.weight_share / stage.precision_of(part).speed
    capacity = stage.cache_tokens * (float(part.settings.get("memory_share", 0.9)) - weights)
    slots, most_tokens = part.batch_rows, part.max_batched_tokens or 8192
    steps, first_steps, ending, now = [], [], [], 0.0
    taken, unread, cached, count = 0, 0, 0, len(arrivals)
    while len(first_steps) < count or ending:
        if not (ending or unread):
            now = max(now, arrivals[taken])
        step, size, read = len(steps), len(ending), 0
        while read < most_tokens - size:
            if not unread:
                if taken == count or arrivals[taken] > now or len(ending) >= slots:
                    break
                if ending and cached + lengths[taken][0] > 0.95 * capacity:
                    break
                unread, taken = lengths[taken][0], taken + 1
            chunk = min(unread, most_tokens - size - read)
            read, unread, cached = read + chunk, unread - chunk, cached + chunk
            if not unread:
                prompt, output = lengths[taken - 1]
                first_steps.append(step)
                heappush(ending, (step + output - 1, prompt + output - 1))
        cached += size
        padded = size if size < 8 else -(-size // 8) * 8
        ms = stage.base_ms + stage.row_ms * padded + stage.context_token_ms * cached
        end = finish(now, ms + stage.prompt_token_ms * max(0, read - 32), step)
        steps.append((now, end, max(1, len(ending))))
        while ending and ending[0][0] == step:
            cached -= heappop(ending)[1]
        now = end
    return steps, first_steps
