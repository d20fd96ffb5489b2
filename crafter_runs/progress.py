"""Training progress: a bar on a terminal, and one line every LOG_INTERVAL seconds in a log file."""

import sys
import time

from tqdm import tqdm

LOG_INTERVAL = 30.0
COUNTERS = "{n:,.0f}/{total:,.0f} steps, {remaining} left, {rate_noinv_fmt}{postfix}"


class Progress:
    def __init__(self, initial_step: int, final_step: int) -> None:
        self.initial_step = initial_step
        self.final_step = final_step
        self.step: float = initial_step
        self.postfix = ""
        self.start_time = time.monotonic()
        self.next_log_time = self.start_time + LOG_INTERVAL
        self.bar = tqdm(
            total=final_step,
            initial=initial_step,
            bar_format="{percentage:3.0f}%|{bar}| " + COUNTERS,
            unit=" steps",
            smoothing=0.02,
            mininterval=1,
            miniters=0,
            disable=None,  # disabled if stderr is not a terminal
        )

    def advance_to(self, step: float) -> None:
        now = time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(self.postfix, refresh=False)
            self.bar.update(step - self.step)
        elif now >= self.next_log_time:
            self.next_log_time = now + LOG_INTERVAL
            options = {"bar_format": COUNTERS, "unit": " steps", "postfix": self.postfix, "initial": self.initial_step}
            print(tqdm.format_meter(step, self.final_step, now - self.start_time, **options), file=sys.stderr)
        self.step = step

    def close(self) -> None:
        self.bar.close()
