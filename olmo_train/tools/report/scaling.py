"""Fits loss = floor + scale × compute^−exponent, and says how far the fit can be trusted."""

from typing import NamedTuple

import numpy as np

FEWEST_POINTS = 4  # One more than the law has parameters, to estimate the noise from.
_EXPONENTS = np.geomspace(0.005, 2, 2000)
_REFITS = 1000
_SAME_BUDGET = 1.05


class Laws(NamedTuple):
    """Each field but `unit` has one value a law."""

    floor: np.ndarray
    scale: np.ndarray
    exponent: np.ndarray
    unit: float  # of compute

    def loss_at(self, compute: np.ndarray) -> np.ndarray:
        """Return each law's loss at each compute. compute: (points,). Result: (laws, points)."""
        power = (compute / self.unit) ** -self.exponent[:, None]
        return self.floor[:, None] + self.scale[:, None] * power


class Fit(NamedTuple):
    best: Laws  # one
    refits: Laws  # fits to simulated noise; the `interval` of any value is its uncertainty


def interval(values: np.ndarray) -> np.ndarray:
    """Return the ends of the 95% interval along the first axis."""
    return np.percentile(values, [2.5, 97.5], axis=0)


def frontier(compute: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Return the indices of the runs that beat all of about their compute or less, cheapest first."""
    kept: list[int] = []
    for index in np.argsort(loss, kind="stable"):
        if not kept or compute[index] * _SAME_BUDGET < compute[kept[-1]]:
            kept.append(index)
    return np.array(kept[::-1], int)


def _least_squares(compute: np.ndarray, losses: np.ndarray) -> Laws:
    """Fit a law to each row of `losses`: (laws, points).

    For a given exponent the law is linear, so each exponent is solved and the best is kept.
    """
    unit = float(compute.min())
    x = (compute / unit) ** -_EXPONENTS[:, None]  # (exponents, points)
    x_centred = x - x.mean(1, keepdims=True)
    centred = losses - losses.mean(1, keepdims=True)
    covariance = centred @ x_centred.T  # (laws, exponents)
    scale = (covariance / (x_centred**2).sum(1)).clip(min=0)
    floor = losses.mean(1, keepdims=True) - scale * x.mean(1)
    error = (centred**2).sum(1, keepdims=True) - scale * covariance

    # A loss is never negative, so neither is its floor.
    product = losses @ x.T
    no_floor = floor < 0
    scale = np.where(no_floor, product / (x**2).sum(1), scale)
    error = np.where(no_floor, (losses**2).sum(1, keepdims=True) - scale * product, error)

    best = np.arange(len(losses)), error.argmin(1)
    return Laws(floor[best].clip(min=0), scale[best], _EXPONENTS[best[1]], unit)


def fit_scaling_law(compute: np.ndarray, loss: np.ndarray) -> Fit:
    """Fit the law to at least `FEWEST_POINTS`, and find its uncertainty by a parametric bootstrap."""
    best = _least_squares(compute, loss[None])
    rng = np.random.default_rng(0)
    freedom = len(loss) - 3
    fitted = best.loss_at(compute)
    # A few residuals say little about the noise, so its size is drawn too, as in Student's t.
    deviation = np.sqrt(((loss - fitted) ** 2).sum() / rng.chisquare(freedom, (_REFITS, 1)))
    noise = deviation * rng.standard_normal((_REFITS, len(loss)))
    return Fit(best, _least_squares(compute, fitted + noise))
