"""A perceptron with one hidden layer, trained by AdamW in numpy."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
Activation = Callable[[FloatArray], FloatArray]  # a softmax or a sigmoid

MAX_STEP_COUNT, MAX_EPOCH_COUNT, BATCH_SIZE = 1500, 8, 256
WARM_UP_FRACTION = 0.07
LEARNING_RATE, WEIGHT_DECAY = 4e-3, 0.1
FIRST_MOMENT_RATE, SECOND_MOMENT_RATE = 0.1, 0.01
INPUT_NOISE = 0.3  # of each feature's standard deviation


class Perceptron(NamedTuple):
    hidden_weights: FloatArray
    hidden_bias: FloatArray
    output_weights: FloatArray
    output_bias: FloatArray

    def compute_logits(self, features: FloatArray) -> FloatArray:
        hidden = np.maximum(features @ self.hidden_weights + self.hidden_bias, 0)
        return np.asarray(hidden @ self.output_weights + self.output_bias, np.float32)

    def shift_logit(self, index: int | slice, offset: float) -> Self:
        output_bias = self.output_bias.copy()
        output_bias[index] += offset
        return self._replace(output_bias=output_bias)


def train_perceptron(
    features: FloatArray,
    targets: FloatArray,
    sample_weights: NDArray[np.floating],
    hidden_count: int,
    activation: Activation,
) -> Perceptron:
    """Minimize the cross-entropy with `targets`, drawing rows in proportion to `sample_weights`."""
    rng = np.random.default_rng(0)
    step_count = min(MAX_STEP_COUNT, math.ceil(MAX_EPOCH_COUNT * len(features) / BATCH_SIZE))
    batches = rng.choice(len(features), (step_count, BATCH_SIZE), p=sample_weights / sample_weights.sum(dtype=float))
    sample = features[batches[:32].ravel()]
    mean, deviations = sample.mean(0), sample.std(0)
    deviations += np.float32(0.05) * deviations.mean() + np.float32(1e-6)  # a channel may be constant
    feature_count, class_count = features.shape[1], targets.shape[1]
    noise = rng.standard_normal((16 * BATCH_SIZE, feature_count), np.float32) * INPUT_NOISE - mean / deviations
    perceptron = Perceptron(
        rng.standard_normal((feature_count, hidden_count), np.float32) * 0.5 / feature_count**0.5,
        np.zeros(hidden_count, np.float32),
        rng.standard_normal((hidden_count, class_count), np.float32) * 0.1,
        np.log(targets[batches[:32].ravel()].mean(0) + np.float32(1e-4)),
    )
    moments = [(np.zeros_like(values), np.zeros_like(values)) for values in perceptron]
    for step, rows in enumerate(batches):
        noise_row = rng.integers(len(noise) - BATCH_SIZE)
        inputs = features[rows] / deviations + noise[noise_row : noise_row + BATCH_SIZE]
        gradients = _compute_gradients(perceptron, inputs, targets[rows], activation)
        learning_rate = LEARNING_RATE * min((step + 1) / step_count / WARM_UP_FRACTION, 1 - step / step_count)
        for values, gradient, (first, second) in zip(perceptron, gradients, moments, strict=True):
            first += FIRST_MOMENT_RATE * (gradient - first)
            second += max(SECOND_MOMENT_RATE, 1 / (step + 1)) * (gradient * gradient - second)
            values -= learning_rate * (first / (np.sqrt(second) + 1e-8) + WEIGHT_DECAY * (values.ndim > 1) * values)
    hidden_weights = perceptron.hidden_weights / deviations[:, None]
    return perceptron._replace(
        hidden_weights=hidden_weights, hidden_bias=perceptron.hidden_bias - mean @ hidden_weights
    )


def _compute_gradients(
    perceptron: Perceptron, inputs: FloatArray, targets: FloatArray, activation: Activation
) -> Perceptron:
    hidden = np.maximum(inputs @ perceptron.hidden_weights + perceptron.hidden_bias, 0)
    output_gradient = activation(hidden @ perceptron.output_weights + perceptron.output_bias) - targets
    hidden_gradient = output_gradient @ perceptron.output_weights.T * (hidden > 0)
    return Perceptron(
        inputs.T @ hidden_gradient, hidden_gradient.sum(0), hidden.T @ output_gradient, output_gradient.sum(0)
    )
