"""Tunes a study, and exports the smallest config within 10% of the winner's throughput.

python api.py STUDY REPOSITORY
"""

import sys

import autotune

result = autotune.load_study(sys.argv[1]).run()
front = result.front()
if front.empty:
    sys.exit("no config meets the study")
print(front[["trial", "config", "throughput_rps", "quality_delta", "host_memory_mb", "target"]])
fast = front[front.throughput_rps >= 0.9 * front.throughput_rps.max()]
smallest = fast.sort_values("host_memory_mb").trial.iloc[0]
print(result.export(sys.argv[2], trial=smallest))
