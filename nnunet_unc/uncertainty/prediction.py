"""One case's result, built from one member's slabs at a time. Networks and stored .npz files both arrive here."""

import itertools
import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.grid import Reorientation
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import LesionOptions, binarize_slabs, to_label_map
from nnunet_unc.uncertainty import sparse_members as sparse
from nnunet_unc.uncertainty.moments import RunningMoments, activate, recover_logits
from nnunet_unc.uncertainty.storage import Array, Workspace

Average = Literal["probabilities", "logits"]
MAPS = ("probability", "variance", "entropy", "mutual_information")
SPREAD_MAPS = ("variance", "mutual_information")
"""The maps that one member cannot give."""


class Prediction:
    """An ensemble's maps for one case. Each is computed when asked for, as a (z, y, x) array on the input's grid.

    `label` is a name from dataset.json, and may be left out where only one map of that kind exists.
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
        self._frame, self._workspace, self._logits = frame, workspace, average == "logits"
        self._moments = RunningMoments(
            (len(labels.names), *frame.shape), workspace, regions=labels.regions, groups=groups, logits=self._logits
        )
        self._members = tempfile.TemporaryFile(dir=workspace.scratch)  # noqa: SIM115 (it lives as long as self)
        weakref.finalize(self, self._members.close)
        self._reading = threading.Lock()

    def add_member(self, slabs: Iterable[Array], *, logits: bool) -> None:
        """Add a member's logits or probabilities: consecutive slabs (heads, z, y, x) that fill the frame."""
        xp, regions = self._workspace.xp, self.labels.regions
        self._moments.next_member()
        pieces, start = [], 0
        for slab in slabs:
            probabilities = activate(xp, slab, regions=regions) if logits else slab
            if self._logits and not logits:
                slab = recover_logits(xp, slab, regions=regions)
            rows = slice(start, start := start + slab.shape[1])
            self._moments.add(rows, probabilities[self.labels.first_head :], slab)
            pieces.append(self._sparse(probabilities, rows))
        maps = [sparse.SparseMap.join(parts) for parts in zip(*pieces, strict=True)]
        sparse.append_member(self._members, self._moments.count - 1, maps)

    def _sparse(self, probabilities: Array, rows: slice) -> list[sparse.SparseMap]:
        xp, to_host = self._workspace.xp, self._workspace.to_host
        heads = probabilities.reshape(len(probabilities), -1)
        foreground = heads[self.labels.first_head :]
        kept = foreground > sparse.FLOOR
        if self.labels.several_classes:
            best = xp.amax(heads, 0)
            if len(heads) * sparse.FLOOR >= 1:  # only then can a winner lie below the floor
                kept |= foreground == best
        (flat,) = xp.where(kept.reshape(-1))
        values, voxels = foreground.reshape(-1)[flat], flat % heads.shape[1]
        wins = to_host((values == best[voxels]) & (values > heads[0][voxels])) if self.labels.several_classes else None
        indices = self._frame.restore_indices(to_host(voxels) + rows.start * math.prod(self._frame.shape[1:]))
        ends = np.searchsorted(to_host(flat), heads.shape[1] * np.arange(len(foreground) + 1))
        whole = sparse.SparseMap(indices.astype(np.uint32), sparse.to_steps(to_host(values)), wins)
        return [whole.part(slice(*pair)) for pair in itertools.pairwise(ends)]

    def finish(self) -> "Prediction":
        self._moments.finish()
        return self

    @property
    def members(self) -> int:
        return self._moments.count

    def binarize(self, thresholds: Sequence[float]) -> list[np.ndarray]:
        """Each label's voxels in the mask, as ascending flat indices."""
        with self._reading:
            slabs = (self._moments.probability(slice(None), rows) for rows in Workspace().slabs(self._moments.shape))
            claimed = binarize_slabs(slabs, self.labels, thresholds)
        return [np.sort(self._frame.restore_indices(indices), kind="stable") for indices in claimed]

    def segmentation(self, options: LesionOptions | None = None) -> np.ndarray:
        options = (options or LesionOptions()).for_results(self.labels)
        return to_label_map(
            self.binarize([options.threshold_or_default] * len(self.labels.names)),
            self._frame.full_shape,
            self.labels,
            options,
        )

    def probability(self, label: str | None = None) -> np.ndarray:
        return self.map("probability", label)

    def variance(self, label: str | None = None) -> np.ndarray:
        return self.map("variance", label)

    def entropy(self, label: str | None = None) -> np.ndarray:
        return self.map("entropy", label)

    def mutual_information(self, label: str | None = None) -> np.ndarray:
        return self.map("mutual_information", label)

    def has(self, kind: str, label: str) -> bool:
        return kind in MAPS and (self.members > 1 or kind not in SPREAD_MAPS)

    def map(self, kind: str, label: str | None = None) -> np.ndarray:
        """The map that one of the four methods above is named for."""
        if kind in SPREAD_MAPS and self.members < 2:
            raise UserError(f"One member has no {kind.replace('_', ' ')}. Use several folds, snapshots or samples.")
        if (
            label is None
            and len(self.labels.names) > 1
            and (self.labels.regions or kind in ("probability", "variance"))
        ):
            raise UserError(f"Name the label: one of {', '.join(self.labels.names)}.")
        index = 0 if label is None else self.labels.index(label)
        return self._assemble(lambda rows: getattr(self._moments, kind)(slice(index, index + 1), rows)[0])

    def heads(self) -> Iterator[np.ndarray]:
        """The probabilities as stock nnU-Net saves them: with the background first, unless the labels are regions."""
        if not self.labels.regions:
            yield self._assemble(lambda rows: (1 - self._moments.probability(slice(None), rows).sum(0)).clip(0), fill=1)
        yield from map(self.probability, self.labels.names)

    def between_fold_share(self) -> dict[str, float]:
        with self._reading:
            return dict(zip(self.labels.names, self._moments.between_fold_share().tolist(), strict=True))

    def case_scores(self) -> dict[str, dict[str, float]]:
        return {label: {"between_fold_share": share} for label, share in self.between_fold_share().items()}

    def stored_at(self, kind: str, label: str) -> None:
        """Nothing is on disk yet."""

    def sparse_members(self) -> sparse.MemberReader:
        return sparse.MemberReader(self._members, self._frame.full_shape, Path("the members"))

    def save_members(self, path: Path) -> None:
        with path.open("wb") as file:
            self._members.seek(0)
            shutil.copyfileobj(self._members, file)

    def _assemble(self, slab: Callable[[slice], np.ndarray], fill: float = 0) -> np.ndarray:
        with self._reading:
            full = np.full(self._frame.full_shape, fill, slab(slice(0, 1)).dtype)
            view = self._frame.view(full)
            for rows in Workspace().slabs((1, *self._frame.shape)):
                view[rows] = slab(rows)
        return full
