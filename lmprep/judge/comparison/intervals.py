"""Paired 95% intervals for the difference between two runs' figures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from lmprep.judge.comparison.results import Difference


class Ratio(NamedTuple):
    """A figure that is `tops.sum() / bottoms.sum()`. Each document or example has one of both."""

    tops: np.ndarray
    bottoms: np.ndarray

    @property
    def value(self) -> float:
        return float(self.tops.sum() / self.bottoms.sum())

    def pulls(self) -> np.ndarray:
        """How far each example moves the figure, to first order."""
        return (self.tops - self.value * self.bottoms) / self.bottoms.sum()


def _margin(first: Ratio, other: Ratio) -> float:
    present = (first.bottoms > 0) | (other.bottoms > 0)
    if (count := int(present.sum())) < 2:
        return np.nan
    variance = np.square(other.pulls() - first.pulls()).sum() * count / (count - 1)
    return float(stdtrit(count - 1, 0.975) * np.sqrt(variance))


def _around(mean: float, margin: float) -> Difference:
    if np.isnan(margin):
        return {"mean": mean, "low": None, "high": None}
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def difference(first: Ratio, other: Ratio) -> Difference:
    return _around(other.value - first.value, _margin(first, other))


def pooled_difference(
    mean: float, pairs: Sequence[tuple[Ratio, Ratio]], weights: Sequence[float]
) -> Difference:
    """For a weighted mean of figures that rest on different examples."""
    margins = np.array([_margin(*pair) for pair in pairs]) * weights / sum(weights)
    return _around(mean, float(np.linalg.norm(margins)))
