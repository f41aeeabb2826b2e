"""A timer that makes its steps itself, as a worker does."""

from mlbench.worker import timing


class Timer(timing.Timer):
    def __init__(self, step, *arguments, **options):
        super().__init__(*arguments, **options)
        self.step = step

    def time(self, *arguments, **options):
        return timing.run_steps(super().time(*arguments, **options), self.step)
