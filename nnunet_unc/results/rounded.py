"""A case's maps as a result stores them. Its masks and tables come from these, so `apply` can make them again."""

import threading
from pathlib import Path

import numpy as np

from nnunet_unc.io.boxes import box_shape
from nnunet_unc.results.layout import RAW_PROBABILITY
from nnunet_unc.results.maps import CaseMaps, MapSource, most_probable_class, tightened
from nnunet_unc.uncertainty.boxed_map import BoxedMap
from nnunet_unc.uncertainty.levels import levels_of
from nnunet_unc.uncertainty.sparse_members import MemberReader


class RoundedMaps(CaseMaps):
    """The `CaseMaps` of a case that has just been computed, rounded to their levels.

    The rounding moves no voxel past a threshold that `apply` allows. With several classes it could change which one is
    the most probable, so the few voxels where it would do so keep their exact probabilities.
    """

    def __init__(self, exact: MapSource, shape: tuple[int, ...]) -> None:
        self.labels, self._exact, self._shape = exact.labels, exact, shape
        self._classes_and_ties: tuple[np.ndarray, np.ndarray] | None = None
        self._finding_ties = threading.Lock()

    @property
    def members(self) -> int:
        return self._exact.members

    def has(self, kind: str, label: str) -> bool:
        return self._exact.has(kind, label)

    def boxed_map(self, kind: str, label: str) -> BoxedMap:
        kind = "probability" if kind == RAW_PROBABILITY else kind
        exact = self._exact.boxed_map(kind, label)
        rounded = _round(exact, kind)
        if kind == "probability" and self.labels.several_classes:
            within = self._find_ties()[1] - [part.start for part in exact.box]
            ties = tuple(within[((within >= 0) & (within < box_shape(exact.box))).all(axis=1)].T)
            rounded.values[ties] = exact.values[ties]
        return tightened(rounded)

    def most_probable_class(self) -> np.ndarray:
        return self._find_ties()[0]

    def _find_ties(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the label map (z, y, x), and the positions (voxels, 3) at which rounding would change it."""
        with self._finding_ties:
            if self._classes_and_ties is None:
                names, read = self.labels.names, self._exact.boxed_map
                exact = most_probable_class((read("probability", name) for name in names), self.labels, self._shape)
                rounded_maps = (_round(read("probability", name), "probability") for name in names)
                changed = np.flatnonzero(most_probable_class(rounded_maps, self.labels, self._shape) != exact)
                self._classes_and_ties = exact, np.column_stack(np.unravel_index(changed, self._shape))
            return self._classes_and_ties

    def stored_at(self, kind: str, label: str) -> None:
        return None

    def sparse_members(self) -> MemberReader:
        return self._exact.sparse_members()

    def save_members(self, path: Path) -> None:
        self._exact.save_members(path)

    def case_scores(self, mask: np.ndarray) -> dict[str, dict[str, float]]:
        return self._exact.case_scores(mask)


def _round(exact: BoxedMap, kind: str) -> BoxedMap:
    return BoxedMap(exact.shape, exact.box, levels_of(kind).round(exact.values), exact.outside)
