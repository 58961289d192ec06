"""One case's maps, built from one member's slabs at a time. Networks and stored .npz files both arrive here."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.images.grid import Reorientation
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.masks import LesionOptions, to_label_map
from nnunet_unc.lesions.runs import Runs
from nnunet_unc.settings import Average, check_average
from nnunet_unc.uncertainty.accessors import MAPS, MEAN_LOGIT, RAW_PROBABILITY, SPREAD_MAPS, MapAccessors
from nnunet_unc.uncertainty.blocks.grid import BlockGrid, CoarseSlabs, Interpolation
from nnunet_unc.uncertainty.blocks.maps import BlockMaps, MemberMaps, Winners, certain_blocks
from nnunet_unc.uncertainty.blocks.running_moments import RunningMoments
from nnunet_unc.uncertainty.blocks.selection import ActiveBand, BlockSelector
from nnunet_unc.uncertainty.moments import activate, background_probability, recover_logits
from nnunet_unc.uncertainty.sparse_members import MemberReader, MemberWriter
from nnunet_unc.uncertainty.workspace import Array, SpillStore, Workspace

_MAX_LOGIT = 128
"""A float32 probability is 0 or 1 beyond this."""


class Prediction(MapAccessors):
    """An ensemble's maps for one case, as `Ensemble.predict_files` and `Ensemble.predict_array` return them.

    Each map is assembled when it is asked for, as a float32 (z, y, x) array on the input's grid. A `label` is a name
    from dataset.json, and may be left out where only one map of that kind exists. A probability under 2^-24 may be
    given as 0.

    Args:
        labels: the dataset's labels.
        frame: the crop and the axis order that the members come in.
        workspace: where the moments live.
        average: "logits" takes the probability and the mask from the mean logits, as stock nnU-Net does.
        groups: the trained fold of each member that will be added, those of a fold in a row; or empty if unknown.
    """

    def __init__(
        self,
        labels: LabelScheme,
        frame: Reorientation,
        workspace: Workspace,
        average: Average,
        groups: Sequence[Hashable] = (),
    ) -> None:
        check_average(average)
        self.labels = labels
        self._frame = frame
        self._workspace = workspace
        self._sums_logits = len(groups) != 1
        self._averages_logits = average == "logits" and self._sums_logits
        self._grid = BlockGrid(frame.shape, labels.heads, workspace)
        self._store = SpillStore(workspace)
        self._moments = RunningMoments(labels, self._grid, workspace, self._store, groups)
        self._selectors: dict[Interpolation, BlockSelector] = {}
        self._members_file = MemberWriter(workspace.scratch)
        self._member_written: Future[None] | None = None
        self._maps = {kind: BlockMaps(self._grid, frame, workspace, self._store) for kind in MAPS}
        self._maps[MEAN_LOGIT] = BlockMaps(self._grid, frame, workspace, self._store, outside=-_MAX_LOGIT)
        self._winners = Winners(labels, self._grid, frame, workspace, self._store) if labels.several_classes else None

    def add_member(self, slabs: Iterable[Array] | CoarseSlabs, *, logits: bool) -> None:
        """Add a member's logits or probabilities, as consecutive slabs (heads, z, y, x) that fill the frame.

        Logits may instead come as `CoarseSlabs`, if all members do so on one grid.
        """
        if not isinstance(slabs, CoarseSlabs):
            slabs = CoarseSlabs(slabs, Interpolation(self._frame.shape, self._frame.shape))
        selector = self._selector_for(slabs.interpolation)
        member = MemberMaps(self.labels, self._grid, self._frame, self._workspace)
        self._moments.next_member()
        for number, source, new_rows in selector.bands(slabs.slabs, logits=logits):
            if self._sums_logits:
                self._add_logits(number, source[:, new_rows], logits=logits)
            band = selector.select(number, source, logits=logits)
            if logits:
                self._activate(band)
            self._moments.add(band)
            member.add(band)
        self._write_member(member)

    def _selector_for(self, interpolation: Interpolation) -> BlockSelector:
        if not self._selectors:
            self._selectors[interpolation] = BlockSelector(self.labels, interpolation, self._grid, self._workspace)
        if interpolation not in self._selectors:
            raise ValueError("All members of a prediction must come on one grid.")
        return self._selectors[interpolation]

    def _add_logits(self, band: int, values: Array, *, logits: bool) -> None:
        """Sum the logits of all heads and voxels, since a later member may make any of them matter.

        Resampling is linear, so this is done on the network's grid, which has the fewer voxels.
        """
        workspace = self._workspace
        total = self._store.pop(("logits", band)) if self.members > 1 else workspace.zeros(values.shape)
        for rows in workspace.slabs(values.shape):
            part = total[:, rows]
            slab = values[:, rows]
            part += slab if logits else recover_logits(workspace.xp, slab, regions=self.labels.regions)
        self._store.put(("logits", band), total)

    def _activate(self, band: ActiveBand) -> None:
        """Replace a band's logits by their probabilities."""
        for position, group in enumerate(band.groups):
            probabilities = activate(self._workspace.xp, group.values, regions=self.labels.regions)
            band.groups[position] = replace(group, values=probabilities)

    def _write_member(self, member: MemberMaps) -> None:
        """Store a member. For a large scan a thread does so, while the network runs the next one."""
        self._wait_for_member()
        if self._grid.is_small:
            member.write(self._members_file, self.members - 1)
            return
        thread = ThreadPoolExecutor(1)
        self._member_written = thread.submit(member.write, self._members_file, self.members - 1)
        thread.shutdown(wait=False)

    def _wait_for_member(self) -> None:
        if self._member_written:
            self._member_written.result()
            self._member_written = None

    def finish(self) -> "Prediction":
        """End the adding of members, and return this prediction. Nothing of it stays on an accelerator."""
        if self._sums_logits:
            self._finish_logits()
        for number in range(len(self._grid.bands)):
            mean = self._moments.finish(number, self._maps)
            if not self._averages_logits:
                self._keep_probabilities(mean)
        self._selectors.clear()
        self._wait_for_member()
        self._members_file.finish()
        return self

    def _finish_logits(self) -> None:
        """Resample the mean logits like one more member, and keep them or the probabilities that they give."""
        (selector,) = self._selectors.values()
        means = (self._store.pop(("logits", band)) / self.members for band in range(len(self._grid.bands)))
        for number, source, _ in selector.bands(means, logits=True):
            band = selector.select(number, source, logits=True, find_certain=self._averages_logits)
            if self._averages_logits:
                self._activate(band)
                self._keep_probabilities(band)
            else:
                for group in band.groups:
                    logits = group.values if self.labels.regions else group.values[1:] - group.values[:1]
                    self._maps[MEAN_LOGIT].add(number, *group.pairs, logits.clip(-_MAX_LOGIT, _MAX_LOGIT))

    def _keep_probabilities(self, band: ActiveBand) -> None:
        """Add a band to the ensemble's probability maps, and to its mask."""
        probabilities = self._maps["probability"]
        for label, blocks in certain_blocks(band).items():
            probabilities.add_constant(band.number, label, blocks, 1)
        for group in band.groups:
            foreground = group.values[self.labels.first_head :]
            if self._averages_logits and self._winners:
                group.values[0] = background_probability(foreground)
            probabilities.add(band.number, *group.pairs, foreground)
        if self._winners:
            self._winners.add(band)

    @property
    def members(self) -> int:
        """The number of members."""
        return self._moments.count

    def binarize(self, thresholds: Sequence[float]) -> list[Runs]:
        """Apply each label's threshold, or the argmax, and return each label's voxels."""
        if self._winners:
            return list(self._winners.runs())
        maps = (self.boxed_map("probability", label) for label in self.labels.names)
        return [
            boxed.runs_where(boxed.values > np.float32(threshold))
            for boxed, threshold in zip(maps, thresholds, strict=True)
        ]

    def segmentation(self, options: LesionOptions | None = None) -> np.ndarray:
        """Return the label map (z, y, x), with the values of dataset.json and the lesions that `options` define."""
        options = (options or LesionOptions()).for_results(self.labels)
        if options.max_false_share:
            raise UserError("max_false_share needs a calibration. Pass both to `predict`, which writes a result.")
        if self._winners and options.min_lesion_voxels == 1:
            return self._winners.label_map().copy()
        voxels = self.binarize([options.threshold_or_default] * len(self.labels.names))
        return to_label_map(voxels, self._frame.full_shape, self.labels, options)

    def has(self, kind: str, label: str) -> bool:
        """Say whether there is a map of a kind, such as "variance", for a label."""
        if kind == MEAN_LOGIT:
            return self.members > 1 and not self._averages_logits
        return kind in MAPS and (self.members > 1 or kind not in SPREAD_MAPS)

    def _load(self, kind: str, label: str) -> BoxedMap:
        if kind in SPREAD_MAPS and self.members < 2:
            raise UserError(f"One member has no {kind.replace('_', ' ')}. Use several folds, snapshots or samples.")
        maps = self._maps["probability" if kind == RAW_PROBABILITY else kind]
        boxed = maps.boxed(self.labels.map_index(kind, label))
        return boxed.read_only() if self._grid.is_small else boxed  # a small case's values are those that are kept

    def block_maps(self, kind: str) -> BlockMaps:
        """Return all maps of a kind, by the index of their label. One that exclusive classes share has the index 0.

        The arrays of "probability" were added as (labels, blocks, block_voxels), with all classes of those blocks.
        """
        return self._maps[kind]

    def heads(self) -> Iterator[np.ndarray]:
        """Yield the probabilities as stock nnU-Net saves them: the background first, unless the labels are regions."""
        if not self.labels.regions:
            foreground = np.zeros(self._frame.full_shape, np.float32)
            for label in self.labels.names:
                boxed = self.boxed_map("probability", label)
                foreground[boxed.box] += boxed.values
            yield np.subtract(1, foreground, out=foreground).clip(0, out=foreground)
        yield from map(self.probability, self.labels.names)

    def between_fold_share(self) -> dict[str, float]:
        """Return, by label, the share of the variance that lies between folds: from 0 to 1, or NaN for one fold."""
        return dict(zip(self.labels.names, self._moments.between_fold_share().tolist(), strict=True))

    def sparse_members(self) -> MemberReader:
        """Open the members' sparse probabilities."""
        return self._members_file.reader(self._frame.full_shape)

    def save_members(self, path: Path) -> None:
        """Write the members' sparse probabilities to a file."""
        self._members_file.save(path)
