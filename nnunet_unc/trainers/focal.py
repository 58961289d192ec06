"""Focal loss (Lin et al. 2017) for nnU-Net's targets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class FocalLoss(nn.Module):
    """The loss sum(w (1 - p)^gamma (-log p)) / sum(w (1 - p)^gamma), for the probability p of a voxel's true class.

    A mean over voxels would shrink with the share of easy background, until SGD no longer moves. Dividing by the sum
    of the weights instead, taken as a constant, keeps the gradient at the scale of cross-entropy, which it equals at
    gamma 0. The divisor is at least one voxel's weight, so a patch that is all right or all ignored gives about 0.

    Args:
        gamma: How strongly voxels that are already right are discounted.
        class_weights: The weight w of each class, with the background first. For regions, it applies inside each.
        regions: If true, the target has a channel for each region, and then one for ignored voxels if there is an
            ignore label. Otherwise it holds the labels, as (batch, 1, ...).
        ignore: The label of voxels that do not count.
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
        self.gamma = gamma
        self.regions = regions
        self.ignore = ignore
        self._weights = torch.tensor(class_weights, dtype=torch.float32) if class_weights else None
        self._min_weight = min(class_weights or [1])
        if regions:  # voxels outside a region have the weight 1
            self._min_weight = min(self._min_weight, 1)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self._weights is not None:
            self._weights = self._weights.to(logits.device)
        margin, weight = self._regions(logits, target) if self.regions else self._labels(logits, target)
        # log p and log(1 - p) both come from the margin, so neither is the logarithm of a rounded 0.
        weight = weight * torch.exp(self.gamma * functional.logsigmoid(-margin))
        return -(weight * functional.logsigmoid(margin)).sum() / weight.sum().detach().clamp_min(self._min_weight)

    def _labels(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-odds of each voxel's true class, and its weight."""
        counted = torch.ones_like(target, dtype=torch.bool) if self.ignore is None else target != self.ignore
        label = torch.where(counted, target, 0).long()
        if logits.shape[1] == 2:
            margin = (logits[:, 1:] - logits[:, :1]) * (2 * label - 1)
        else:
            margin = logits.gather(1, label) - logits.scatter(1, label, -torch.inf).logsumexp(1, keepdim=True)
        weight = logits.new_ones(()) if self._weights is None else self._weights[label]
        return margin, torch.where(counted, weight, 0)

    def _regions(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-odds that each voxel is on its true side of each region, and its weight."""
        inside = target[:, : logits.shape[1]].bool()
        weight = logits.new_ones(())
        if self._weights is not None:
            weight = torch.where(inside, self._weights.view(-1, *[1] * (logits.ndim - 2)), 1)
        if self.ignore is not None:
            weight = torch.where(target[:, -1:].bool(), 0, weight)
        return torch.where(inside, logits, -logits), weight


class SumOfLosses(nn.ModuleList):
    """The sum of several losses on the same logits and target."""

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return torch.stack([loss(logits, target) for loss in self]).sum()
