"""`python -m mlbench tune`: search the lists and ranges for the best setting within limits."""

from pathlib import Path

from mlbench.cli import sweep
from mlbench.cli.script import with_script_as_overrides
from mlbench.modes.tune.space import Space
from mlbench.plan.request import ConfigFiles, Request

_HELP = """\
Search for the highest throughput, or for a latency workload the shortest step, within limits.

usage: python -m mlbench tune [key=value ...] [--config-dir DIR] [-- train.py arguments]

The keys are a sweep's (see python -m mlbench --help), and their lists and ranges are the space.
The baseline is the first value of every key, unless +baseline.<column>=value says otherwise.

  measure.memory_gib=20  the memory cap; by default most of what is free
  tune.max_drift=0.02    the most that the output may differ from the baseline's at the same batch
  tune.drift=COLUMN      the column that this limits; by default drift_rel, or the workload's first
  tune.seconds=300       the time for the whole search; `resume DIR` goes on from there
  tune.batch=KEY         the key that is the batch size, if its name does not say so

Examples:
  python -m mlbench tune workload=lm_train 'sweep.batch_size=range(1,513)' precision=fp32,bf16
  python -m mlbench tune '+sweep.batch=range(1,257)' -- train.py --batch-size {batch}"""


def main(argv: list[str], folder: Path | None = None) -> int:
    options = sweep.parse(with_script_as_overrides(argv))
    if options.help or not argv:
        print(_HELP)
        return 0
    if options.version or options.hydra_help or options.shell_completion:
        return sweep.main(argv)
    files = ConfigFiles(options.config_dir, options.config_path, options.config_name)
    space = Space(Request(options.overrides, [], True, files, folder))
    if options.cfg or options.info:
        sweep.show(space, options)
        return 0
    return sweep.run(space)
