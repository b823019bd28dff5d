"""How a score follows from a mixture, and the mixture with the best scores.

Each source is worth some part of the most useful one to a target. The target's loss falls as a
power of the worth of the mixture, as a loss does with the amount of data. That is convex, so the
mean over targets has one minimum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import LinearConstraint, least_squares, minimize
from scipy.special import boxcox

from lmprep.errors import LmprepError

_LEAST_LOG_WORTH = -9.0
_EXPONENT = 0.1  # fixed, since a few dozen proxies cannot tell it from the worths
_RIDGE = 1e-3


class Law(NamedTuple):
    level: float
    slope: float
    worths: np.ndarray  # by source

    def predict(self, shares: np.ndarray) -> np.ndarray:
        """For mixtures [..., sources]."""
        return self.level - self.slope * boxcox(shares @ self.worths, -_EXPONENT)


def least_runs(sources: int) -> int:
    """One for each of a law's free parameters, and two to check it."""
    return sources + 3


def _with_worths(log_worths: np.ndarray, shares: np.ndarray, scores: np.ndarray) -> Law:
    """The level and the slope are a straight line's, so only the worths need a search."""
    worths = np.exp(log_worths)
    gains = boxcox(shares @ worths, -_EXPONENT)
    slope = max(-np.cov(gains, scores, ddof=0)[0, 1] / (gains.var() + 1e-12), 0.0)
    return Law(float(scores.mean() + slope * gains.mean()), float(slope), worths)


def fit_law(shares: np.ndarray, scores: np.ndarray) -> Law:
    """From the proxies' mixtures [runs, sources] and one target's scores [runs]."""
    scale = scores.std() or 1.0

    def errors(log_worths: np.ndarray) -> np.ndarray:
        misses = _with_worths(log_worths, shares, scores).predict(shares) - scores
        return np.append(misses / scale, _RIDGE * log_worths)

    # One start takes each source by the straight line's slope, and one has a single useful source.
    slopes = np.linalg.lstsq(shares, scores.mean() - scores, rcond=None)[0]
    ranks = (slopes - slopes.max()) / (np.ptp(slopes) or 1.0)
    starts = (ranks - 0.01, np.where(ranks < 0, -4.0, -0.01))
    fits = [
        least_squares(
            errors, start, bounds=(_LEAST_LOG_WORTH, 0), loss="soft_l1", f_scale=0.3, ftol=1e-5
        )
        for start in starts
    ]
    return _with_worths(min(fits, key=lambda fit: fit.cost).x, shares, scores)


def left_out_predictions(shares: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each proxy's score, by a law that was fitted to all the others."""
    others = ~np.eye(len(scores), dtype=bool)
    laws = (fit_law(shares[rest], scores[rest]) for rest in others)
    return np.array([law.predict(own) for law, own in zip(laws, shares, strict=True)])


def correlation(predicted: np.ndarray, measured: np.ndarray) -> float:
    varies = predicted.std() > 0 and measured.std() > 0
    return float(np.corrcoef(predicted, measured)[0, 1]) if varies else 0.0


def best_shares(laws: Sequence[Law], caps: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The mixture within `caps` whose predicted mean is lowest."""
    scale = sum(law.slope for law in laws) or 1.0

    def cost(shares: np.ndarray) -> float:
        return float(sum(law.predict(shares) - law.level for law in laws) / scale)

    found = minimize(
        cost,
        start,
        method="SLSQP",
        bounds=[(0, cap) for cap in caps],
        constraints=LinearConstraint(np.ones(len(caps)), 1, 1),
        options={"ftol": 1e-10, "maxiter": 1000},
    )
    if not (np.isfinite(found.x).all() and found.fun <= cost(start) + 1e-9):
        raise LmprepError(f"the laws have no minimum ({found.message}); try more --runs")
    return np.asarray(found.x)


def effects(law: Law, shares: np.ndarray, step: float) -> np.ndarray:
    """For each source, the change when it gets `step` of the mixture from all in proportion."""
    return law.predict((1 - step) * shares + step * np.eye(len(shares))) - law.predict(shares)
