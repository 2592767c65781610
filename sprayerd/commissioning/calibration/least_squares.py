"""Nonlinear least squares for a few parameters, with their uncertainties."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

MAX_EVALUATIONS = 60  # bounds an ill-conditioned fit, such as the focal length from a board parallel to the sensor
REGULARIZATION = 1e-12  # gives a parameter that the data do not constrain a very large, finite variance


class LeastSquaresFit(NamedTuple):
    values: FloatArray
    residuals: FloatArray
    unit_covariance: FloatArray  # for residuals of unit variance

    @property
    def cost(self) -> float:
        return float(self.residuals @ self.residuals)

    @property
    def residual_std(self) -> float:
        return math.sqrt(self.cost / max(1, len(self.residuals) - len(self.values)))

    def compute_sigmas(self, min_residual_std: float = 0.0) -> FloatArray:
        return np.asarray(np.sqrt(np.diag(self.unit_covariance)) * max(self.residual_std, min_residual_std))


def solve_least_squares(
    compute_residuals: Callable[[FloatArray], FloatArray], initial_values: Sequence[float] | FloatArray
) -> LeastSquaresFit:
    from scipy import optimize  # deferred: 0.5 s of CPU time that commands without a fit do not need

    result = optimize.least_squares(
        compute_residuals, initial_values, method="lm", x_scale="jac", max_nfev=MAX_EVALUATIONS
    )
    jacobian = np.asarray(result.jac)
    covariance = np.linalg.inv(jacobian.T @ jacobian + REGULARIZATION * np.eye(len(result.x)))
    return LeastSquaresFit(result.x, result.fun, np.asarray(covariance, float))
