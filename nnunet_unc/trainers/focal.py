"""Focal loss (Lin et al. 2017) for nnU-Net's targets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class FocalLoss(nn.Module):
    """sum(w (1 - p)^gamma (-log p)) / sum(w (1 - p)^gamma), where p is the probability of a voxel's true class.

    A mean over voxels would shrink with the share of easy background, until SGD no longer moves. Dividing by the sum
    of the weights instead, taken as a constant, keeps the gradient at the scale of cross-entropy, which it equals at
    gamma 0. The divisor is at least one voxel's weight, so a patch that is all right or all ignored gives about 0.

    Exclusive labels: the target is (batch, 1, ...), and `class_weights` starts with the background. Regions: the target
    has a channel for each, then one for ignored voxels if there is an ignore label; weights apply inside a region.
    """

    def __init__(
        self,
        gamma: float,
        class_weights: Sequence[float] | None = None,
        *,
        regions: bool = False,
        ignore: int | None = None,
    ) -> None:
        super().__init__()
        self.gamma, self.regions, self.ignore = gamma, regions, ignore
        self._weights = torch.tensor(class_weights, dtype=torch.float32) if class_weights else None
        self._lightest = min(*class_weights, 1 if regions else float("inf")) if class_weights else 1

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self._weights is not None:
            self._weights = self._weights.to(logits.device)
        margin, weight = self._regions(logits, target) if self.regions else self._labels(logits, target)
        # log p and log(1 - p) both come from the margin, so neither is the logarithm of a rounded 0.
        weight = weight * torch.exp(self.gamma * functional.logsigmoid(-margin))
        return -(weight * functional.logsigmoid(margin)).sum() / weight.sum().detach().clamp_min(self._lightest)

    def _labels(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds of each voxel's true class, and its weight."""
        counted = torch.ones_like(target, dtype=torch.bool) if self.ignore is None else target != self.ignore
        label = (target * counted).long()
        if logits.shape[1] == 2:
            margin = (logits[:, 1:] - logits[:, :1]) * (2 * label - 1)
        else:
            margin = logits.gather(1, label) - logits.scatter(1, label, -torch.inf).logsumexp(1, keepdim=True)
        return margin, counted if self._weights is None else counted * self._weights[label]

    def _regions(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        inside = target[:, : logits.shape[1]].bool()
        weight = logits.new_ones(()) if self.ignore is None else ~target[:, -1:].bool()
        if self._weights is not None:
            weight = weight * torch.where(inside, self._weights.view(-1, *[1] * (logits.ndim - 2)), 1)
        return torch.where(inside, logits, -logits), weight


class SumOfLosses(nn.ModuleList):
    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return torch.stack([loss(logits, target) for loss in self]).sum()
