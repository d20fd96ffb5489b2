"""95 % intervals over seeds. With fewer than two seeds, both bounds are NaN."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

NO_INTERVAL = math.nan, math.nan


def compute_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return Student's t interval of the mean."""
    if len(values) < 2:
        return NO_INTERVAL
    if not np.ptp(values):  # SciPy's interval is NaN
        return values[0], values[0]
    return stats.t.interval(0.95, len(values) - 1, np.mean(values), np.std(values, ddof=1) / math.sqrt(len(values)))


def compute_prediction_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the interval for the value of one more seed."""
    if len(values) < 2:
        return NO_INTERVAL
    margin = stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) * math.sqrt(1 + 1 / len(values))
    return float(np.mean(values) - margin), float(np.mean(values) + margin)


def compute_difference_interval(values: Sequence[float], baseline: Sequence[float]) -> tuple[float, float]:
    """Return Welch's interval of mean(values) - mean(baseline)."""
    if min(len(values), len(baseline)) < 2:
        return NO_INTERVAL
    if not np.ptp(values) and not np.ptp(baseline):  # SciPy's interval is NaN
        return values[0] - baseline[0], values[0] - baseline[0]
    return tuple(stats.ttest_ind(values, baseline, equal_var=False).confidence_interval())
