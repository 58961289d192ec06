"""One network over one image: a member's logits, tile by tile."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nnunet_unc.errors import UserError
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.memory import MemoryPlan, TorchWorkspace
from nnunet_unc.inference.network import MemberNetwork
from nnunet_unc.inference.tiles import TiledImage


class SlidingWindowPredictor:
    """nnU-Net's sliding window for one image, which all members of a model share.

    Logits come as consecutive float32 slabs (heads, z, y, x) that fill the image. The network holds one member at a
    time, so they must be used up before the next member's are asked for.

    Args:
        network: The network.
        image: The preprocessed image (channels, z, y, x).
        step_size: The distance between tiles, as a share of the patch.
        workspace: Where tiles are blended, and how thick a slab is.
        memory: How large a batch is, and whether weights are kept.
        on_passes: It is told after each tile how many forward passes over the whole image that amounts to.
    """

    def __init__(
        self,
        network: MemberNetwork,
        image: Tensor,
        *,
        step_size: float,
        workspace: TorchWorkspace,
        memory: MemoryPlan,
        on_passes: Callable[[float], None],
    ) -> None:
        self._network, self._memory = network, memory
        slab_rows = workspace.rows_per_slab((network.heads, *image.shape[1:]))
        self._image = TiledImage(image.to(workspace.device), network.patch, step_size, slab_rows)
        self._channels, self._on_passes = len(image), on_passes

    def logits(self, member: Member) -> Iterator[Tensor]:
        """Yield a member's logits, averaged over the mirrors of its view."""
        network, view = self._network, member.view
        network.load(member, keep=self._memory.keep_weights)
        if network.choice is None:  # a corner tile is often empty, and would show no fault
            network.choose(member, lambda: self._image.central_tiles(view, self._batch_size()))
        slabs = self._image.blended_logits(
            network, view, self._batch_size(), lambda share: self._on_passes(share * len(view.mirrors))
        )
        for slab in slabs:
            if not slab.sum().isfinite():
                remedy = "Try --precision fp32" if network.dtype == torch.float16 else "Retrain that fold"
                raise UserError(f"{member.checkpoint.path} gives NaN or infinite outputs. {remedy}, or leave it out.")
            yield slab

    def _batch_size(self) -> int:
        return self._network.batch_size(self._channels, self._memory.batch_share)
