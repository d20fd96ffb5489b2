"""Training progress: a bar on a terminal, and one line every LOG_INTERVAL seconds in a log file."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
LOG_INTERVAL = 30.0
MEASUREMENT_SECONDS = 4.0  # an update that takes longer gives the run's first rate


def format_duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


class Progress:
    """`rate` covers whole iterations: steps are counted during updates, so a running average would be too low."""

    def __init__(self, initial_step: int, final_step: int) -> None:
        self.initial_step = initial_step
        self.final_step = final_step
        self.postfix = ""
        self.rate = 0.0  # steps per second; 0 until it is measured
        self.start_time = time.monotonic()
        self.next_log_time = self.start_time
        self.bar = tqdm(
            total=final_step,
            initial=initial_step,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            mininterval=1,
            miniters=0,
            disable=None,  # disabled if stderr is not a terminal
        )
        self.advance_to(initial_step)

    def track_update(self, minibatches: Iterable[T], first_step: int, step_count: int, count: int) -> Iterator[T]:
        """Yield the `count` minibatches of the update for `step_count` steps, and advance after each."""
        rollout_seconds = time.monotonic() - self.start_time
        warm_time = 0.0
        for index, minibatch in enumerate(minibatches):
            yield minibatch
            warm_time = warm_time or time.monotonic()  # the first minibatch compiles and allocates, so it is not timed
            if not self.rate and (seconds := time.monotonic() - warm_time) > MEASUREMENT_SECONDS:
                self.rate = step_count / (rollout_seconds + seconds / index * count)
                duration = format_duration((self.final_step - self.initial_step) / self.rate)
                tqdm.write(f"Expected duration, as measured on this machine: {duration} plus evaluations", sys.stderr)
                self.next_log_time = 0
            self.advance_to(first_step + step_count * min((index + 1) / count, 1))
        self.rate = (first_step + step_count - self.initial_step) / (time.monotonic() - self.start_time)

    def describe_step(self, step: float) -> str:
        parts = [f"{step:,.0f}/{self.final_step:,} steps"]
        if self.rate:
            parts += [f"{tqdm.format_interval((self.final_step - step) / self.rate)} left", f"{self.rate:,.1f} steps/s"]
        return ", ".join(filter(None, [*parts, self.postfix]))

    def advance_to(self, step: float) -> None:
        if not self.bar.disable:
            self.bar.set_description_str(self.describe_step(step), refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() >= self.next_log_time:
            self.next_log_time = time.monotonic() + LOG_INTERVAL
            print(self.describe_step(step), file=sys.stderr)

    def close(self) -> None:
        self.bar.close()
