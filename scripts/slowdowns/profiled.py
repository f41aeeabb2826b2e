"""The peer: `python profiled.py train.py` prints torch.profiler's table, as JSON."""

import json
import os
import runpy
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import profile

WARM, STEPS = 10, 40
profiler, updates = profile(profile_memory=True), []


def note(*_):
    updates.append(None)
    if len(updates) == WARM:
        profiler.start()
    if len(updates) == WARM + STEPS:
        profiler.stop()
        table = {
            row.key: {
                "time": row.self_cpu_time_total,
                "memory": row.self_cpu_memory_usage,
                "host_reads": row.count * ("local_scalar" in row.key),
            }
            for row in profiler.key_averages()
        }
        print(json.dumps(table), flush=True)
        os._exit(0)


if __name__ == "__main__":
    register_optimizer_step_post_hook(note)
    sys.path[0] = os.getcwd()
    runpy.run_path(sys.argv[1], run_name="__main__")
