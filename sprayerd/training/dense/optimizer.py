"""Muon: momentum with orthogonalized updates, so that rare features are learned as fast as common ones."""

from typing import Any

import torch
from torch import Tensor, nn

from sprayerd.training.loop import has_native_bfloat16

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s coefficients
ITERATION_COUNT = 4
ADAM_STEP_RMS = 0.2  # matches AdamW's update size, so that both use one learning rate
MIN_MATRIX_SIDE = 16


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    x: Tensor = (matrix / (matrix.norm() + 1e-12)).to(
        torch.bfloat16 if has_native_bfloat16(matrix.device) else torch.float32
    )
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(ITERATION_COUNT):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= MIN_MATRIX_SIDE


class Muon(torch.optim.AdamW):
    """Muon for channel-mixing weights, AdamW for the rest. torch.optim.Muon does not support convolutions."""

    def __init__(self, network: nn.Module, learning_rate: float, weight_decay: float) -> None:
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in weights if is_matrix(weight)], "weight_decay": weight_decay},
            {"params": [weight for weight in weights if not is_matrix(weight)], "weight_decay": 0},
        ]
        super().__init__(groups, learning_rate, foreach=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for weight in group["params"]:
            # AdamW's state loading requires a "step" entry.
            state = self.state[weight] or {"step": torch.tensor(0.0), "momentum": torch.zeros_like(weight)}
            self.state[weight] = state
            update = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
            step_size = group["lr"] * ADAM_STEP_RMS * max(update.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                orthogonalize_matrix(update).view_as(weight), alpha=step_size
            )
            weight.grad = None  # makes AdamW skip this weight
        return super().step(closure)
