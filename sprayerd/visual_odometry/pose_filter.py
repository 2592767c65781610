"""An extended Kalman filter of one camera's pose, from matched rays.

The state holds six axes with their rates and accelerations, the same axes and rates at the keyframe, and the lens's
radial correction. Positions are relative to the keyframe: its nadir is the origin, at heading zero. The covariance is
conditional on the scale, which `ScaleFilter` estimates: with the scale in this state, every acceleration would be
explained in part by shrinking it.
"""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sprayerd.core.odometry.track import Points
from sprayerd.visual_odometry.birds_eye_view import FloatValues
from sprayerd.visual_odometry.image_registration import compute_median

# Pitch and roll are positive where the lens looks ahead and right of its nominal direction.
AHEAD, RIGHT, YAW, HEIGHT, PITCH, ROLL = range(AXIS_COUNT := 6)
RATE, ACCEL, KEYFRAME, RADIAL, STATE_COUNT = 6, 12, 18, 30, 31  # offsets in the state

# Each axis's white jerk, in (m/s³)² s or (rad/s³)² s: a boom that swings 0.1 m or 1° at about 1 Hz.
JERK_DENSITIES = np.array([10.0, 2.0, 0.5, 20.0, 30.0, 5.0])
# Each density adapts within these factors, so that a steady boom's noise is smoothed and a fast swing is tracked.
MAX_JERK_FACTOR = 30.0
INITIAL_JERK_FACTORS = np.array([0.5, 0.1, 0.1, 0.1, 0.002, 0.005])
MIN_JERK_FACTORS = np.array([0.5, 0.03, 0.03, 0.005, 0.001, 0.005])  # any machine may brake at any time
JERK_ADAPTATION_GAIN, CORRELATION_TARGET, MAX_CORRELATION = 0.4, 0.04, 6.0
INITIAL_RATE_SIGMAS = np.array([5.0, 0.5, 0.3, 0.5, 0.2, 0.1])
INITIAL_ACCEL_SIGMAS = np.array([1.0, 1.0, 0.3, 2.0, 2.0, 1.0])
TILT_SIGMA_RAD, TILT_CORRELATION_S = 0.03, 1.0
# The surface itself changes along the track. Variances per metre, on level soil and for each unit of relief squared.
SURFACE_HEIGHT_VARIANCE, SURFACE_SLOPE_VARIANCE, RELIEF_VARIANCE_GAIN = 0.003**2, 0.002**2, 0.5
RADIAL_VARIANCE_PER_M = 1e-6
MIN_RADIAL_BASELINE = 0.05  # in heights; over a shorter one, the tiles' noise would bias the distortion

SIGMAS_PER_MEDIAN = 1.48
OUTLIER_SIGMAS = 2.5  # the residual that halves a tile's weight
TILE_CORRELATION_FACTOR = 1.5  # neighbouring tiles share errors, so each counts for less than an independent one
CLUTTER_EXPONENT = 1.5
MAX_ITERATION_COUNT = 4
CONVERGED_SIGMAS = 3.0

_AXES = np.arange(AXIS_COUNT)
_STATE_AXES = np.arange(STATE_COUNT) % AXIS_COUNT
_IDENTITY = np.eye(STATE_COUNT)
_MEASURED = np.r_[KEYFRAME : KEYFRAME + 2 * AXIS_COUNT, : 2 * AXIS_COUNT, RADIAL]
_POSE_INDICES = _MEASURED[:-1].reshape(2, 2, AXIS_COUNT)  # by frame, derivative and axis
_FRAME_SIGNS = np.array([[-1.0], [1.0]])


def project_rays(poses: Sequence[FloatValues] | FloatValues, rays: Points) -> Points:
    """Return where `rays` meet the surface. `poses` has one entry for each axis."""
    tilt = poses[PITCH] + 1j * poses[ROLL]
    level_rays = (rays + tilt) / (1 - (rays * np.conj(tilt)).real)
    return np.asarray(poses[AHEAD] + 1j * poses[RIGHT] + np.exp(1j * poses[YAW]) * poses[HEIGHT] * level_rays)


def compute_rays(poses: Sequence[FloatValues] | FloatValues, points: Points) -> Points:
    """The inverse of `project_rays`, for small tilts."""
    tilt = poses[PITCH] + 1j * poses[ROLL]
    level_rays = (points - poses[AHEAD] - 1j * poses[RIGHT]) * np.exp(-1j * poses[YAW]) / poses[HEIGHT]
    return np.asarray((level_rays - tilt) / (1 + (level_rays * np.conj(tilt)).real))


class LearnedParameters(NamedTuple):
    """The estimates that persist across a restart of the filter."""

    radial_variance: float
    radial_correction: float = 0.0
    jerk_factors: FloatValues = INITIAL_JERK_FACTORS


class PoseFilter:
    def __init__(self, height_m: float, min_ray_sigma: float, learned: LearnedParameters) -> None:
        """The first frame is the keyframe. `min_ray_sigma` is the least noise of a matched ray."""
        self.state = np.zeros(STATE_COUNT)
        self.state[HEIGHT] = height_m
        pose_sigmas = [0, 0, 0, 0, TILT_SIGMA_RAD, TILT_SIGMA_RAD]
        scales = np.where(_AXES >= PITCH, np.sqrt(learned.jerk_factors), 1.0)
        sigmas = np.r_[pose_sigmas, scales * INITIAL_RATE_SIGMAS, scales * INITIAL_ACCEL_SIGMAS]
        self.covariance = np.diag(np.pad(sigmas**2, (0, STATE_COUNT - KEYFRAME)))
        self.state[RADIAL], self.covariance[RADIAL, RADIAL] = learned.radial_correction, learned.radial_variance
        self.relief = 0.0  # the scatter of the tiles' distances, as a fraction of the height
        self.ray_sigma = self._min_ray_sigma = min_ray_sigma  # across the direction of travel
        self._jerk_factors, self._previous_corrections = learned.jerk_factors, np.zeros(AXIS_COUNT)
        self._step_s = math.nan
        self.state[KEYFRAME + HEIGHT], self._keyframe_zoom = height_m, 1.0
        self.set_keyframe()

    @property
    def scale_m(self) -> float:
        """The first frame's height, by the current estimate. Images measure only its ratio to later heights."""
        return float(self.state[KEYFRAME + HEIGHT] / self._keyframe_zoom)

    @property
    def learned(self) -> LearnedParameters:
        return LearnedParameters(self.covariance[RADIAL, RADIAL], self.state[RADIAL], self._jerk_factors)

    def scale_axes(self, factor: float, axes: Sequence[int] = (AHEAD, RIGHT, HEIGHT)) -> None:
        self.state[:RADIAL].reshape(-1, AXIS_COUNT)[:, axes] *= factor

    def take_scale_variance(self) -> float:
        """Remove and return the relative variance of the scale, which changes of the surface have added."""
        variance = float(self.covariance[KEYFRAME + HEIGHT, KEYFRAME + HEIGHT])
        self._update_axis(KEYFRAME + HEIGHT, 0.0, 1e-18)
        return max(0.0, variance) / float(self.state[KEYFRAME + HEIGHT]) ** 2

    def set_keyframe(self) -> None:
        """Make the current frame the keyframe."""
        self._keyframe_zoom *= self.state[HEIGHT] / self.state[KEYFRAME + HEIGHT]
        transform = _IDENTITY.copy()
        rotation = cmath.rect(1, -self.state[YAW])
        for index in (RATE, ACCEL):
            transform[index : index + 2, index : index + 2] = [
                [rotation.real, -rotation.imag],
                [rotation.imag, rotation.real],
            ]
        transform[:HEIGHT] = 0
        transform[KEYFRAME:RADIAL] = transform[:ACCEL]
        self.state, self.covariance = transform @ self.state, transform @ self.covariance @ transform.T

    def predict(self, step_s: float, timestamp_sigma_s: float) -> None:
        if not abs(step_s - self._step_s) < 1e-6:
            self._step_s, self._transition, self._unit_noise = step_s, *_build_motion_model(step_s)
        self.state = self._transition @ self.state
        covariance = self._transition @ self.covariance @ self._transition.T
        covariance += self._unit_noise * (JERK_DENSITIES * self._jerk_factors)[_STATE_AXES]
        covariance[AHEAD, AHEAD] += 2 * (self.state[RATE] * timestamp_sigma_s) ** 2
        # A change of the surface affects both frames alike, as they see the same ground.
        distance_m, relief_variance = abs(self.state[RATE]) * step_s, RELIEF_VARIANCE_GAIN * self.relief**2
        for axis, variance in (
            (HEIGHT, (SURFACE_HEIGHT_VARIANCE + relief_variance) * self.state[HEIGHT] ** 2),
            (PITCH, SURFACE_SLOPE_VARIANCE),
            (ROLL, SURFACE_SLOPE_VARIANCE),
        ):
            covariance[axis::KEYFRAME, axis::KEYFRAME] += variance * distance_m
        covariance[RADIAL, RADIAL] += RADIAL_VARIANCE_PER_M * distance_m
        self.covariance = covariance
        for axis in (PITCH, ROLL):  # without travel, the images show only changes of tilt
            self._update_axis(axis, -self.state[axis], TILT_SIGMA_RAD**2 * TILT_CORRELATION_S / step_s)

    def _update_axis(self, index: int, innovation: float, variance: float) -> None:
        column = self.covariance[index]
        gain = column / (column[index] + variance)
        self.state, self.covariance = self.state + gain * innovation, self.covariance - gain[:, None] * column

    def update_rays(self, rays: Points, radial_gradients: Points, delays_s: FloatValues, support: float) -> None:
        """Row 0 of each argument is for the keyframe, and row 1 for the same ground points in the current frame.

        `delays_s` is the time of each ray's exposure after its frame's timestamp. `support` is the fraction of the
        tiles that matched: stubble that prevents other matches also biases these, along the direction of travel.
        """
        prior, state = self.state, self.state
        measured_covariance = self.covariance[:, _MEASURED]
        prior_covariance = measured_covariance[_MEASURED]
        for iteration in range(MAX_ITERATION_COUNT):
            residuals, jacobian = _linearize_rays(state, rays, radial_gradients, delays_s)
            # Relief displaces a tile only along the direction of travel, so the two components have separate noise.
            step = complex(state[AHEAD], state[RIGHT]) / state[HEIGHT] - residuals.mean()
            jacobian[-1] *= abs(step) > MIN_RADIAL_BASELINE
            direction = step.conjugate() / abs(step) if step else 1.0
            residuals, jacobian = residuals * direction, jacobian * direction
            components = np.array([residuals.real, residuals.imag])
            deviations = components if iteration else components - [[compute_median(row)] for row in components]
            sigmas = [max(SIGMAS_PER_MEDIAN * compute_median(np.abs(row)), self._min_ray_sigma) for row in deviations]
            inverse_variances = np.array([[sigmas[0] ** -2], [sigmas[1] ** -2]])
            tile_weights = 1 / (1 + ((deviations**2 * inverse_variances).sum(axis=0) / OUTLIER_SIGMAS**2) ** 2)
            rows = np.concatenate([jacobian.real, jacobian.imag], axis=1)
            inverse_variances[0] *= support**CLUTTER_EXPONENT
            weighted_rows = rows * (inverse_variances * tile_weights / TILE_CORRELATION_FACTOR).ravel()
            information = weighted_rows @ rows.T
            # This form needs no inverse of the covariance, which is singular.
            system = _IDENTITY[: len(_MEASURED), : len(_MEASURED)] + information @ prior_covariance
            gradient = information @ (state - prior)[_MEASURED] - weighted_rows @ components.ravel()
            previous_state, state = state, prior + measured_covariance @ np.linalg.solve(system, gradient)
            if np.abs((state - previous_state)[_MEASURED] @ rows).max() < CONVERGED_SIGMAS * sigmas[1]:
                break
        covariance = self.covariance - measured_covariance @ np.linalg.solve(
            system, information @ measured_covariance.T
        )
        self._adapt_noise(state - prior, (self.covariance - covariance).diagonal())
        self.state, self.covariance = state, (covariance + covariance.T) / 2
        self.ray_sigma = sigmas[1]
        if abs(step) > 20 * sigmas[1]:
            self.relief = math.sqrt(max(0.0, sigmas[0] ** 2 - 2 * sigmas[1] ** 2)) / abs(step)

    def _adapt_noise(self, corrections: FloatValues, variances: FloatValues) -> None:
        """Consecutive corrections have the same sign if a density is too low, and alternate if it is too high."""
        normalized = corrections[RATE:ACCEL] / np.sqrt(np.maximum(variances[RATE:ACCEL], 1e-18))
        correlations = (normalized * self._previous_corrections).clip(-MAX_CORRELATION / 2, MAX_CORRELATION)
        factors = self._jerk_factors * np.exp(JERK_ADAPTATION_GAIN * (correlations - CORRELATION_TARGET))
        self._jerk_factors, self._previous_corrections = factors.clip(MIN_JERK_FACTORS, MAX_JERK_FACTOR), normalized


def _build_motion_model(step_s: float) -> tuple[FloatValues, FloatValues]:
    """Return the transition and the process noise of constant acceleration with unit white jerk."""
    powers = step_s ** np.arange(6)
    kinematics = np.array([[1, step_s, powers[2] / 2], [0, 1, step_s], [0, 0, 1]])
    unit_noise = powers[[[5, 4, 3], [4, 3, 2], [3, 2, 1]]] / [[20, 8, 6], [8, 3, 2], [6, 2, 1]]
    transition, noise = _IDENTITY.copy(), np.zeros((STATE_COUNT, STATE_COUNT))
    transition[:KEYFRAME, :KEYFRAME].reshape(3, AXIS_COUNT, 3, AXIS_COUNT)[:, _AXES, :, _AXES] = kinematics
    noise[:KEYFRAME, :KEYFRAME].reshape(3, AXIS_COUNT, 3, AXIS_COUNT)[:, _AXES, :, _AXES] = unit_noise
    return transition, noise


def _linearize_rays(
    state: FloatValues, rays: Points, radial_gradients: Points, delays_s: FloatValues
) -> tuple[Points, Points]:
    """Return the residual between each pair's ground points, and its derivative by each of `_MEASURED`.

    The residual is in heights: in metres, a smaller scale would always fit better.
    """
    values, rates = state[_POSE_INDICES].transpose(1, 2, 0)[..., None]  # each by axis and frame
    rays = rays + state[RADIAL] * radial_gradients
    poses = values + rates * delays_s
    tilt = poses[PITCH] + 1j * poses[ROLL]
    inverse_depths = 1 / (1 - (rays * tilt.conj()).real)
    level_rays = (rays + tilt) * inverse_depths
    inverse_height = 1 / state[KEYFRAME + HEIGHT]
    rotations = np.exp(1j * poses[YAW]) * (_FRAME_SIGNS * inverse_height)

    jacobian = np.empty((2, 2, AXIS_COUNT, rays.shape[1]), complex)
    by_axis = jacobian[:, 0].swapaxes(0, 1)
    by_axis[AHEAD], by_axis[RIGHT] = _FRAME_SIGNS * inverse_height, _FRAME_SIGNS * inverse_height * 1j
    by_axis[HEIGHT] = rotations * level_rays
    offsets = by_axis[HEIGHT] * poses[HEIGHT]
    by_axis[YAW] = 1j * offsets
    tilt_gains = rotations * poses[HEIGHT] * inverse_depths
    by_axis[PITCH], by_axis[ROLL] = (
        tilt_gains * (1 + level_rays * rays.real),
        tilt_gains * (1j + level_rays * rays.imag),
    )
    residuals = (offsets + (poses[AHEAD] + 1j * poses[RIGHT]) * by_axis[AHEAD]).sum(axis=0)
    jacobian[:, 1] = jacobian[:, 0] * delays_s[:, None]
    by_radial = (tilt_gains * radial_gradients).sum(axis=0)
    by_axis[HEIGHT, 0] -= residuals * inverse_height
    return residuals, np.concatenate([jacobian.reshape(-1, rays.shape[1]), by_radial[None]])
