"""One case's maps, built from one member's slabs at a time. Networks and stored .npz files both arrive here."""

import itertools
import math
import shutil
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.grid import Reorientation
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import LesionOptions, binarize_slabs, to_label_map
from nnunet_unc.uncertainty import sparse_members as sparse
from nnunet_unc.uncertainty.boxed_map import BoxedMap
from nnunet_unc.uncertainty.moments import RunningMoments, activate, recover_logits
from nnunet_unc.uncertainty.storage import Array, Workspace, temporary_file

Average = Literal["probabilities", "logits"]
MAPS = ("probability", "variance", "entropy", "mutual_information")
"""The kinds of map that a user can choose from."""
SPREAD_MAPS = ("variance", "mutual_information")
"""The maps that one member cannot give."""
MEAN_LOGIT = "mean_logit"
"""The map that an out-of-fold calibration is applied to. It exists where it says more than the probability does."""
_MAX_LOGIT = 128
"""A float32 probability is 0 or 1 beyond this."""


class Prediction:
    """An ensemble's maps for one case, as `Ensemble.predict_files` and `Ensemble.predict_array` return them.

    Each map is computed when it is asked for, as a float32 (z, y, x) array on the input's grid. A `label` is a name
    from dataset.json, and may be left out where only one map of that kind exists.

    Args:
        labels: the dataset's labels.
        frame: the crop and the axis order that the members come in.
        workspace: where the moments live.
        average: "logits" takes the probability and the mask from the mean logits, as stock nnU-Net does.
        groups: the trained fold of each member that will be added, or empty if that is unknown.
    """

    def __init__(
        self,
        labels: LabelScheme,
        frame: Reorientation,
        workspace: Workspace,
        average: Average,
        groups: Sequence[Hashable] = (),
    ) -> None:
        if average not in ("probabilities", "logits"):
            raise UserError(f"average must be 'probabilities' or 'logits', not {average!r}.")
        self.labels = labels
        self._frame, self._workspace, self._averages_logits = frame, workspace, average == "logits"
        self._moments = RunningMoments(
            (len(labels.names), *frame.shape),
            workspace,
            regions=labels.regions,
            groups=groups,
            logits=self._averages_logits or len(groups) != 1,
        )
        self._members_file = temporary_file(self, workspace.scratch)
        self._reading = threading.Lock()

    def add_member(self, slabs: Iterable[Array], *, logits: bool) -> None:
        """Add a member's logits or probabilities, as consecutive slabs (heads, z, y, x) that fill the frame."""
        xp, regions = self._workspace.xp, self.labels.regions
        self._moments.next_member()
        sparse_slabs, start = [], 0
        for slab in slabs:
            if logits:
                probabilities, slab_logits = activate(xp, slab, regions=regions), slab
            elif self._moments.has_logits:
                probabilities, slab_logits = slab, recover_logits(xp, slab, regions=regions)
            else:
                probabilities, slab_logits = slab, None
            rows = slice(start, start + slab.shape[1])
            self._moments.add(rows, probabilities[self.labels.first_head :], slab_logits)
            sparse_slabs.append(self._to_sparse(probabilities, rows))
            start = rows.stop
        maps = [sparse.SparseMap.join(parts) for parts in zip(*sparse_slabs, strict=True)]
        sparse.append_member(self._members_file, self._moments.count - 1, maps)

    def _to_sparse(self, probabilities: Array, rows: slice) -> list[sparse.SparseMap]:
        """Return each label's voxels of a slab (heads, rows, y, x) that are worth storing."""
        xp, to_host = self._workspace.xp, self._workspace.to_host
        heads = probabilities.reshape(len(probabilities), -1)
        foreground, slab_voxels = heads[self.labels.first_head :], heads.shape[1]
        kept = foreground > sparse.FLOOR
        if self.labels.several_classes:
            highest = xp.amax(heads, 0)
            if len(heads) * sparse.FLOOR >= 1:  # only then can the argmax lie below the floor
                kept |= foreground == highest
        (positions,) = xp.where(kept.reshape(-1))
        values, voxels = foreground.reshape(-1)[positions], positions % slab_voxels
        wins = None
        if self.labels.several_classes:
            wins = to_host((values == highest[voxels]) & (values > heads[0][voxels]))
        indices = self._frame.restore_indices(to_host(voxels) + rows.start * math.prod(self._frame.shape[1:]))
        all_labels = sparse.SparseMap(indices.astype(np.uint32), sparse.to_steps(to_host(values)), wins)
        label_starts = np.searchsorted(to_host(positions), slab_voxels * np.arange(len(foreground) + 1))
        return [all_labels.part(slice(start, stop)) for start, stop in itertools.pairwise(label_starts)]

    def finish(self) -> "Prediction":
        """End the adding of members, and return this prediction."""
        self._moments.finish()
        return self

    @property
    def members(self) -> int:
        """The number of members."""
        return self._moments.count

    def binarize(self, thresholds: Sequence[float]) -> list[np.ndarray]:
        """Apply each label's threshold, or the argmax. Returns each label's voxels as ascending flat indices."""
        with self._reading:
            slabs = (self._probability(slice(None), rows) for rows in Workspace().slabs(self._moments.shape))
            voxels = binarize_slabs(slabs, self.labels, thresholds)
        return [np.sort(self._frame.restore_indices(indices), kind="stable") for indices in voxels]

    def segmentation(self, options: LesionOptions | None = None) -> np.ndarray:
        """Return the label map (z, y, x), with the threshold and the smallest lesion that `options` give."""
        options = (options or LesionOptions()).for_results(self.labels)
        voxels = self.binarize([options.threshold_or_default] * len(self.labels.names))
        return to_label_map(voxels, self._frame.full_shape, self.labels, options)

    def probability(self, label: str | None = None) -> np.ndarray:
        """Return the mean of the members' probabilities, or the probability of their mean logits if so chosen."""
        return self.map("probability", label)

    def raw_probability(self, label: str | None = None) -> np.ndarray:
        """Return the same as `probability`, since a prediction is never calibrated."""
        return self.probability(label)

    def variance(self, label: str | None = None) -> np.ndarray:
        """Return the variance of the members' probabilities."""
        return self.map("variance", label)

    def entropy(self, label: str | None = None) -> np.ndarray:
        """Return the entropy of the mean probability, in nats. Exclusive labels share one map."""
        return self.map("entropy", label)

    def mutual_information(self, label: str | None = None) -> np.ndarray:
        """Return the entropy of the mean minus the mean of the members' entropies, in nats."""
        return self.map("mutual_information", label)

    def has(self, kind: str, label: str) -> bool:
        """Say whether there is a map of a kind, such as "variance", for a label."""
        if kind == MEAN_LOGIT:
            return self.members > 1 and not self._averages_logits
        return kind in MAPS and (self.members > 1 or kind not in SPREAD_MAPS)

    def map(self, kind: str, label: str | None = None) -> np.ndarray:
        """Return a map by the name of its kind, such as "variance"."""
        if kind in SPREAD_MAPS and self.members < 2:
            raise UserError(f"One member has no {kind.replace('_', ' ')}. Use several folds, snapshots or samples.")
        if label is None and len(self.labels.names) > 1 and self.labels.owner(kind, self.labels.names[0]):
            raise UserError(f"Name the label: one of {', '.join(self.labels.names)}.")
        read = {
            "probability": self._probability,
            "variance": self._moments.variance,
            "entropy": self._moments.entropy,
            "mutual_information": self._moments.mutual_information,
            MEAN_LOGIT: self._rounded_mean_logit,
        }[kind]
        index = 0 if label is None else self.labels.index(label)
        outside = -_MAX_LOGIT if kind == MEAN_LOGIT else 0
        return self._assemble(lambda rows: read(slice(index, index + 1), rows)[0], outside)

    def boxed_map(self, kind: str, label: str | None = None) -> BoxedMap:
        """Return the same as `map`, but only within the box outside of which its label is negligible."""
        return BoxedMap.whole(self.map(kind, label))

    def _probability(self, labels: slice, rows: slice) -> np.ndarray:
        if self._averages_logits:
            return self._moments.activated_mean_logit(labels, rows)
        return self._moments.mean(labels, rows)

    def _rounded_mean_logit(self, labels: slice, rows: slice) -> np.ndarray:
        """Round so that the map compresses well: to 1/256, and to 1/8 in the far background, where most voxels are."""
        logits = self._moments.mean_logit(labels, rows).clip(-_MAX_LOGIT, _MAX_LOGIT)
        steps = np.where(logits > -8, np.float32(256), np.float32(8))
        return np.rint(logits * steps) / steps

    def heads(self) -> Iterator[np.ndarray]:
        """Yield the probabilities as stock nnU-Net saves them: the background first, unless the labels are regions."""
        if not self.labels.regions:
            yield self._assemble(lambda rows: (1 - self._probability(slice(None), rows).sum(0)).clip(0), outside=1)
        yield from map(self.probability, self.labels.names)

    def between_fold_share(self) -> dict[str, float]:
        """Return each label's share of the variance that lies between folds. It is NaN for a single fold."""
        with self._reading:
            return dict(zip(self.labels.names, self._moments.between_fold_share().tolist(), strict=True))

    def case_scores(self, mask: np.ndarray) -> dict[str, dict[str, float]]:
        """Return, for each label, the columns of cases.csv that come from the moments. None depends on the mask."""
        return {label: {"between_fold_share": share} for label, share in self.between_fold_share().items()}

    def stored_at(self, kind: str, label: str) -> None:
        """Return None, since no map is on disk yet."""

    def sparse_members(self) -> sparse.MemberReader:
        """Open the members' sparse probabilities."""
        return sparse.MemberReader(self._members_file, self._frame.full_shape, Path("the members"))

    def save_members(self, path: Path) -> None:
        """Write the members' sparse probabilities to a file."""
        with path.open("wb") as file:
            self._members_file.seek(0)
            shutil.copyfileobj(self._members_file, file)

    def _assemble(self, read_rows: Callable[[slice], np.ndarray], outside: float) -> np.ndarray:
        """Build a map on the input's grid from its slabs in the frame, with the value `outside` beyond the crop."""
        with self._reading:
            full = np.full(self._frame.full_shape, outside, read_rows(slice(0, 1)).dtype)
            view = self._frame.view(full)
            for rows in Workspace().slabs((1, *self._frame.shape)):
                view[rows] = read_rows(rows)
        return full
