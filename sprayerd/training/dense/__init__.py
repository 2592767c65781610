"""Training for `dense`."""

from sprayerd.training.dense.training import train_model

__all__ = ["train_model"]
