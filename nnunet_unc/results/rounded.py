"""A case's maps as a result stores them. Its masks and tables come from these, so `apply` can make them again."""

import threading
from pathlib import Path

import numpy as np

from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.results.layout import RAW_PROBABILITY
from nnunet_unc.results.maps import CaseMaps, MapSource
from nnunet_unc.uncertainty.blocks.maps import BlockMaps
from nnunet_unc.uncertainty.moments import argmax_labels, background_probability
from nnunet_unc.uncertainty.prediction import MAPS, MEAN_LOGIT, Prediction
from nnunet_unc.uncertainty.quantization import quantizer_of
from nnunet_unc.uncertainty.sparse_members import MemberReader


class RoundedMaps(CaseMaps):
    """The `CaseMaps` of a case that has just been computed, rounded to their levels.

    The rounding moves no voxel past a threshold that `apply` allows. With several classes it could change which one is
    the most probable, so the few voxels where it would do so keep their exact probabilities.

    Args:
        exact: the case, which says which maps it has.
        prediction: where its maps are. They are rounded in its blocks, which hold far fewer voxels than their boxes.
    """

    def __init__(self, exact: MapSource, prediction: Prediction) -> None:
        self.labels = exact.labels
        self._exact = exact
        self._prediction = prediction
        self._rounded: dict[str, BlockMaps] = {}
        self._rounding = {kind: threading.Lock() for kind in (*MAPS, MEAN_LOGIT)}

    @property
    def members(self) -> int:
        return self._exact.members

    def has(self, kind: str, label: str) -> bool:
        return self._exact.has(kind, label)

    def boxed_map(self, kind: str, label: str) -> BoxedMap:
        kind = "probability" if kind == RAW_PROBABILITY else kind
        if not self.has(kind, label):
            return self._exact.boxed_map(kind, label)  # which says what is missing
        with self._rounding[kind]:
            if kind not in self._rounded:
                is_contested = kind == "probability" and self.labels.several_classes
                rounding = _round_classes if is_contested else quantizer_of(kind).round
                self._rounded[kind] = self._prediction.block_maps(kind).transformed(rounding)
        boxed = self._rounded[kind].boxed(self.labels.index(label) if self.labels.owner(kind, label) else 0)
        # A box of blocks is tight enough, unless the case is so small that it is one block.
        return boxed.tightened() if boxed.values.shape == boxed.shape else boxed

    def most_probable_class(self) -> np.ndarray:
        return self._prediction.segmentation()

    def stored_at(self, kind: str, label: str) -> None:
        return None

    def sparse_members(self) -> MemberReader:
        return self._exact.sparse_members()

    def save_members(self, path: Path) -> None:
        self._exact.save_members(path)

    def case_scores(self, mask: np.ndarray) -> dict[str, dict[str, float]]:
        return self._exact.case_scores(mask)


def _round_classes(exact: np.ndarray) -> np.ndarray:
    """Round the probabilities (labels, ...) of all classes, but not where another would become the most probable."""
    rounded = quantizer_of("probability").round(exact)
    numbers = np.arange(1, len(exact) + 1, dtype=np.float32)[:, None, None]
    before, after = (argmax_labels(np, background_probability(p), p, numbers) for p in (exact, rounded))
    np.copyto(rounded, exact, where=before != after)
    return rounded
