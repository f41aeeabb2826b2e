"""Which lines make a point differ from its baseline? Where do one point's costs lie?"""

from mlbench.run.session import Mode, Session

_HELP = """\
Measure as a sweep does, and then name the lines and settings that explain each difference.
With one point, show where its time and memory go.

usage: python -m mlbench why [key=value ...] [-- train.py arguments]

The keys are a sweep's: see python -m mlbench --help.

Examples:
  python -m mlbench why env.revision=main,worktree -- train.py
  python -m mlbench why workload=bptt sweep.n_latent=0,20
  python -m mlbench why -- train.py"""


class Why(Mode):
    name, help, needs_words = "why", _HELP, True

    def run(self, session: Session) -> None:
        session.measure_grid(explains=True)


MODE = Why
