"""95 % intervals over seeds. With fewer than two seeds, both bounds are NaN."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

NO_INTERVAL = math.nan, math.nan


def compute_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return Student's t interval of the mean."""
    if len(values) < 2:
        return NO_INTERVAL
    margin = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values) - margin), float(np.mean(values) + margin)


def compute_prediction_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the interval for the value of one more seed."""
    if len(values) < 2:
        return NO_INTERVAL
    margin = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) * math.sqrt(1 + 1 / len(values))
    return float(np.mean(values) - margin), float(np.mean(values) + margin)


def compute_difference_interval(values: Sequence[float], baseline: Sequence[float]) -> tuple[float, float]:
    """Return Welch's interval of mean(values) - mean(baseline)."""
    counts = np.array([len(values), len(baseline)])
    if counts.min() < 2:
        return NO_INTERVAL
    variances = np.array([np.var(values, ddof=1), np.var(baseline, ddof=1)]) / counts
    difference = np.mean(values) - np.mean(baseline)
    margin = 0.0
    if variances.any():
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
        margin = stdtrit(degrees_of_freedom, 0.975) * math.sqrt(variances.sum())
    return float(difference - margin), float(difference + margin)
