"""One case's maps as one value, whether they were just predicted, are stored, or have been recalibrated."""

import threading
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from scipy.special import expit

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.labels import ROI, LabelScheme
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.results.layout import GENEROUS, NUMBERED_MAPS, Layout, copy_file, read_map, require_as_written
from nnunet_unc.results.records import REPAIR, CaseRecord
from nnunet_unc.uncertainty.accessors import MAPS, MEAN_LOGIT, RAW_PROBABILITY
from nnunet_unc.uncertainty.blocks.maps import BlockMaps
from nnunet_unc.uncertainty.findings import Assessment
from nnunet_unc.uncertainty.moments import argmax_labels, background_probability
from nnunet_unc.uncertainty.prediction import Prediction
from nnunet_unc.uncertainty.quantization import quantizer_of
from nnunet_unc.uncertainty.sparse_members import MemberReader

Value = TypeVar("Value")


@dataclass(frozen=True)
class LazyMap:
    """How to get one map.

    Attributes:
        load: returns it.
        file: the file that holds it as it is, if there is one.
        load_rounded: returns it as a result would store it. It is None if the map is rounded already.
    """

    load: Callable[[], BoxedMap]
    file: Path | None = None
    load_rounded: Callable[[], BoxedMap] | None = None


@dataclass(frozen=True, kw_only=True)
class CaseMaps:
    """One case's maps and its members. Nothing is read or computed until it is asked for.

    Attributes:
        members: the number of members.
        table: each map by its kind and label. `RAW_PROBABILITY` is in it only if it differs from the probability.
        open_members: opens the members' sparse probabilities.
        save_members: writes those to a file.
        most_probable_class: gives the argmax (z, y, x) of several exclusive classes, from their raw probabilities.
        scores: gives a label's columns of cases.csv that the members' masks cannot give, for a mask of the case.
        calibration: the calibration that is in the maps already.
        mask: the label map (z, y, x) that goes with the maps, or None if it is to be made from them.
        earlier_assessment: gives a label's findings in the result that these maps are from, if there is one.
        contradicts_mask: whether the probabilities of a stock folder show that the mask beside them was edited.
        save_as_stock: writes nnU-Net's own .npz and .pkl into a folder, if those are wanted.
    """

    labels: LabelScheme
    grid: Grid
    members: int
    table: Mapping[tuple[str, str], LazyMap]
    open_members: Callable[[], MemberReader]
    save_members: Callable[[Path], None]
    most_probable_class: Callable[[], np.ndarray]
    scores: Callable[[str, LabelMap], dict[str, float]]
    calibration: Calibration | None = None
    mask: np.ndarray | None = None
    earlier_assessment: Callable[[str], Assessment] | None = None
    contradicts_mask: bool = False
    save_as_stock: Callable[[Path], None] | None = None

    @classmethod
    def of(cls, prediction: Prediction, grid: Grid, kinds: Iterable[str] = (*MAPS, MEAN_LOGIT)) -> "CaseMaps":
        """Offer the maps that a prediction has of these kinds."""
        labels = prediction.labels
        table = {}
        for kind in kinds:
            exact = _keeping_latest(partial(prediction.boxed_map, kind))
            rounded = once(partial(_round_blocks, prediction, kind))
            for label in labels.names:
                if prediction.has(kind, label):
                    load_rounded = partial(_from_blocks, rounded, labels.map_index(kind, label))
                    table[kind, label] = LazyMap(partial(exact, labels.owner(kind, label)), load_rounded=load_rounded)
        shares = prediction.between_fold_share()
        return cls(
            labels=labels,
            grid=grid,
            members=prediction.members,
            table=table,
            open_members=prediction.sparse_members,
            save_members=prediction.save_members,
            most_probable_class=prediction.segmentation,
            scores=lambda label, _: {"between_fold_share": shares[label]},
        )

    @classmethod
    def stored(
        cls, layout: Layout, case: str, record: CaseRecord, grid: Grid, calibration: Calibration | None
    ) -> "CaseMaps":
        """Offer the maps that a result folder holds of a case. `calibration` is the one that it was made with."""
        labels = layout.dataset.labels
        files = set(record.files)
        read = partial(read_map, layout, record=record, grid=grid)
        table = {}
        for kind in (*MAPS, MEAN_LOGIT, RAW_PROBABILITY, GENEROUS, ROI, *NUMBERED_MAPS):
            load = read if kind in NUMBERED_MAPS else _keeping_latest(read)
            for label in labels.names:
                path = layout.map_path(kind, label, case)
                if layout.name_of(path) in files:
                    table[kind, label] = LazyMap(partial(load, path), path)

        @cache
        def members_file() -> Path:
            require_as_written(layout, layout.members_path(case), record)
            return layout.members_path(case)

        @cache  # it stays open as long as the case, since listing its content takes longer than reading a label
        def members_archive() -> zipfile.ZipFile:
            with wrap_read_errors(members_file(), REPAIR):
                return zipfile.ZipFile(members_file())

        def argmax() -> np.ndarray:
            probabilities = (_raw_probability(table, calibration, label) for label in labels.names)
            return most_probable_class(probabilities, labels, grid.shape)

        return cls(
            labels=labels,
            grid=grid,
            members=len(record.inputs.members),
            table=table,
            open_members=lambda: MemberReader(members_archive(), grid.shape, members_file()),
            save_members=lambda path: copy_file(members_file(), path),
            most_probable_class=argmax,
            scores=lambda label, _: {"between_fold_share": record.scores(label)["between_fold_share"]},
            calibration=calibration,
        )

    def has(self, kind: str, label: str) -> bool:
        """Say whether `table` has a map of a kind, such as "variance", for a label."""
        return (kind, label) in self.table

    @property
    def roi(self) -> BoxedMap | None:
        """The user's region of interest, which is 1 where lesions may lie, if there is one."""
        label = self.labels.names[0]
        return self.boxed_map(ROI, label) if self.has(ROI, label) else None

    @property
    def has_all_probabilities(self) -> bool:
        """Whether every label has a probability, as it takes to make a mask."""
        return all(self.has("probability", label) for label in self.labels.names)

    def boxed_map(self, kind: str, label: str) -> BoxedMap:
        """Return a map. Every label that has a probability has a `RAW_PROBABILITY` too."""
        if kind == RAW_PROBABILITY and self.has("probability", label):
            return _raw_probability(self.table, self.calibration, label)
        if not self.has(kind, label):
            raise UserError(f"The case of {self.grid.path} has no {kind} map of {label}.")
        return self.table[kind, label].load()

    def rounded(self) -> "CaseMaps":
        """Return the maps as a result stores them. Its masks and tables come from these, so `apply` can repeat them.

        The rounding moves no voxel past a threshold that `apply` allows, and changes no voxel's most probable class.
        """
        table = {key: LazyMap(entry.load_rounded) if entry.load_rounded else entry for key, entry in self.table.items()}
        return replace(self, table=table)


def once(compute: Callable[[], Value]) -> Callable[[], Value]:
    """Cache the value of a function. Threads that ask at the same time wait for the first."""
    lock = threading.Lock()
    cached = cache(compute)

    def get() -> Value:
        with lock:
            return cached()

    return get


def _keeping_latest(load: Callable[..., BoxedMap]) -> Callable[..., BoxedMap]:
    """Keep the latest map of a kind, so that working through the labels loads each one once."""
    return lru_cache(maxsize=1)(lambda key: load(key).read_only())


def _raw_probability(table: Mapping[tuple[str, str], LazyMap], calibration: Calibration | None, label: str) -> BoxedMap:
    if (RAW_PROBABILITY, label) in table:
        return table[RAW_PROBABILITY, label].load()
    probability = table["probability", label].load()
    if calibration is None or not calibration.labels[label].changes_probability:
        return probability
    inverse = calibration.labels[label].recalibration.inverse()  # format 1 did not keep the raw probability
    return replace(probability, values=inverse(probability.values))


def _round_blocks(prediction: Prediction, kind: str) -> BlockMaps:
    """Round all maps of a kind in the prediction's blocks, which hold far fewer voxels than their boxes."""
    has_argmax = kind == "probability" and prediction.labels.several_classes
    return prediction.block_maps(kind).transformed(_round_classes if has_argmax else quantizer_of(kind).round)


def _round_classes(exact: np.ndarray) -> np.ndarray:
    """Round the probabilities (labels, ...) of all classes, but not where another would become the most probable."""
    rounded = quantizer_of("probability").round(exact)
    numbers = np.arange(1, len(exact) + 1, dtype=np.float32)[:, None, None]
    before, after = (argmax_labels(np, background_probability(p), p, numbers) for p in (exact, rounded))
    np.copyto(rounded, exact, where=before != after)
    return rounded


def _from_blocks(blocks: Callable[[], BlockMaps], index: int) -> BoxedMap:
    """A box of blocks is tight enough, unless the case is so small that it is one block."""
    boxed = blocks().boxed(index)
    return boxed.tightened() if boxed.values.shape == boxed.shape else boxed


def mean_logit_probabilities(maps: CaseMaps) -> Callable[[str], BoxedMap]:
    """Return a function from a label to the probability that the mean of a case's members' logits gives.

    Averaging probabilities softens them, and averaging logits does not. So this is the probability that is on the scale
    of a single fold. A case without a map of mean logits has one checkpoint, or has averaged its logits already.
    The raw probability also stands in where the softmax lacks a class, since the result was made with --labels.
    """

    @once
    def log_denominator() -> np.ndarray:
        """That of the softmax, in which the background has a logit of 0."""
        total = np.zeros(maps.grid.shape, np.float32)
        for label in maps.labels.names:
            logits = maps.boxed_map(MEAN_LOGIT, label)
            np.logaddexp(total[logits.box], logits.values, out=total[logits.box])
        return total

    def probability(label: str) -> BoxedMap:
        if not maps.has(MEAN_LOGIT, label) or (maps.labels.several_classes and not maps.has_all_probabilities):
            return maps.boxed_map(RAW_PROBABILITY, label)
        logits = maps.boxed_map(MEAN_LOGIT, label)
        if not maps.labels.several_classes:
            return BoxedMap(logits.shape, logits.box, expit(logits.values))
        return BoxedMap(logits.shape, logits.box, np.exp(logits.values - log_denominator()[logits.box]))

    return probability


def most_probable_class(probabilities: Iterable[BoxedMap], labels: LabelScheme, shape: tuple[int, ...]) -> np.ndarray:
    """Return the argmax (z, y, x), from one class's probability at a time. As in nnU-Net, a tie goes to the lower."""
    winner = np.zeros(shape, labels.dtype)
    highest = np.zeros(shape, np.float32)
    total = np.zeros(shape, np.float32)
    for value, probability in zip(labels.painted, probabilities, strict=True):
        box = probability.box
        np.copyto(winner[box], value, where=probability.values > highest[box])
        np.maximum(highest[box], probability.values, out=highest[box])
        total[box] += probability.values
    background = np.subtract(1, total, out=total)
    np.copyto(winner, 0, where=highest <= background)
    return winner
