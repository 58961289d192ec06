"""One network over one image: each member's logits, in full or by way of an anchor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from nnunet_unc.errors import UserError
from nnunet_unc.inference.anchors import Stretch, mirror_sets
from nnunet_unc.inference.device import MemoryPlan, TorchWorkspace, free_bytes
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.runner import Runner
from nnunet_unc.inference.tiles import Mirror, TiledImage


class SlidingWindowPredictor:
    """`advance` is told how many passes over the whole image each tile has added."""

    def __init__(
        self,
        runner: Runner,
        data: Tensor,
        step_size: float,
        workspace: TorchWorkspace,
        load: MemoryPlan,
        advance: Callable[[float], None] = lambda passes: None,
    ) -> None:
        self._runner, self._workspace, self._load, self._advance = runner, workspace, load, advance
        self._shape = (runner.heads, *data.shape[1:])
        self._image = TiledImage(
            data.to(workspace.device), runner.patch, step_size, workspace.rows_per_slab(self._shape)
        )
        self._channels = len(data)

    def _blended(self, mirrors: Sequence[Mirror]) -> Iterator[Tensor]:
        batch_size = self._runner.batch_size(self._channels, self._load)
        return self._image.logits(self._runner, mirrors, batch_size, lambda share: self._advance(share * len(mirrors)))

    def tiles(self, member: Member) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tile, and a member's logits for it without mirrors."""
        self._runner.use(member, keep=self._load.keep_weights)
        for corner, logits in self._image.tile_logits(
            self._runner, [()], self._runner.batch_size(self._channels, self._load)
        ):
            yield self._image.tile(corner), logits

    def members(self, stretch: Stretch, mirrors: Sequence[Mirror], size: int) -> Iterator[Iterator[Tensor]]:
        """Each member's slabs of logits, which must be used up before the next member's are asked for.

        Each member runs on a set m of `size` mirrors. Unless that is all of them, its logits are
        mean over mirrors of anchor + member(m) - anchor(m). Blending is linear, so this is done on whole images.
        """
        sets = mirror_sets(mirrors, size)
        offsets = self._offsets(stretch, sets) if len(sets) > 1 else None
        for number, member in enumerate(stretch):
            self._runner.use(member, keep=self._load.keep_weights)
            slabs = self._blended(sets[turn := number % len(sets)])
            yield self._finite(offsets(turn, slabs) if offsets else slabs, member)

    def _offsets(
        self, stretch: Stretch, sets: Sequence[Sequence[Mirror]]
    ) -> Callable[[int, Iterator[Tensor]], Iterator[Tensor]]:
        workspace = replace(self._workspace, room=min(self._workspace.room, free_bytes(self._workspace.device) // 3))
        mean, *own = workspace.allocate([self._shape] * (1 + min(len(sets), len(stretch))))
        self._runner.use_anchor(stretch, keep=self._load.keep_weights)
        for turn, mirrors in enumerate(sets):
            for rows, slab in zip(workspace.slabs(self._shape), self._blended(mirrors), strict=True):
                mean[:, rows] += slab / len(sets)
                if turn < len(own):
                    own[turn][:, rows] = slab

        def shifted(turn: int, slabs: Iterator[Tensor]) -> Iterator[Tensor]:
            for rows, slab in zip(workspace.slabs(self._shape), slabs, strict=True):
                yield slab.sub_(own[turn][:, rows]).add_(mean[:, rows])

        return shifted

    def _finite(self, slabs: Iterator[Tensor], member: Member) -> Iterator[Tensor]:
        for slab in slabs:
            if not slab.sum().isfinite():
                remedy = "Try --precision fp32" if self._runner.can_overflow else "Retrain that fold"
                raise UserError(f"{member.checkpoint.path} gives NaN or infinite outputs. {remedy}, or leave it out.")
            yield slab
