"""Labels and regions as dataset.json declares them. nnU-Net's LabelManager does the same, but imports torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError


@dataclass(frozen=True)
class LabelScheme:
    """The foreground labels, in the order of the network's outputs."""

    names: tuple[str, ...]
    values: tuple[tuple[int, ...], ...]
    """The mask values that belong to each label: one, or several for a region."""
    region_order: tuple[int, ...] | None = None
    """The value painted for each region, or None if the labels exclude each other."""
    ignore: int | None = None

    @classmethod
    def from_dataset(cls, dataset: Mapping[str, Any]) -> "LabelScheme":
        declared = {
            name: tuple(int(v) for v in (value if isinstance(value, list | tuple) else [value]))
            for name, value in dataset["labels"].items()
        }
        ignore = declared.pop("ignore", (None,))[0]
        foreground = {name: values for name, values in declared.items() if any(values)}
        if not foreground or not all(0 <= v < 2**16 for values in foreground.values() for v in values):
            raise ValueError("there must be foreground labels, with values below 65536")
        if any(len(values) > 1 for values in declared.values()):
            order = tuple(int(value) for value in dataset["regions_class_order"])
            if len(order) != len(foreground):
                raise ValueError("regions_class_order must have one entry for each region")
            return cls(tuple(foreground), tuple(foreground.values()), order, ignore)
        names = {values: name for name, values in reversed(foreground.items())}
        if sorted(names) != [(value,) for value in range(1, len(names) + 1)]:
            raise ValueError("label values must be consecutive")
        return cls(tuple(names[values] for values in sorted(names)), tuple(sorted(names)), None, ignore)

    @property
    def regions(self) -> bool:
        return self.region_order is not None

    @property
    def several_classes(self) -> bool:
        """Whether labels compete, so that the mask is an argmax and no threshold applies."""
        return not self.regions and len(self.names) > 1

    @property
    def first_head(self) -> int:
        """The first foreground output of the network: exclusive labels have the background before it."""
        return 0 if self.regions else 1

    @property
    def heads(self) -> int:
        return self.first_head + len(self.names)

    @property
    def painted(self) -> tuple[int, ...]:
        """The value that each label leaves in the mask."""
        return self.region_order or tuple(value for (value,) in self.values)

    @property
    def dtype(self) -> type[np.uint8] | type[np.uint16]:
        return np.uint8 if max(*self.painted, *map(max, self.values), self.ignore or 0) < 255 else np.uint16

    def owner(self, kind: str, label: str) -> str | None:
        """The label whose map of a kind this is; exclusive labels share one entropy and one mutual information."""
        return None if kind in ("entropy", "mutual_information") and not self.regions else label

    def largest(self, kind: str) -> float:
        """The highest value that a kind of map can have."""
        return {"probability": 1, "variance": 0.25}.get(kind, math.log(2 if self.regions else self.heads))

    def index(self, name: str) -> int:
        if name not in self.names:
            raise UserError(f"There is no label {name!r}. Choose from: {', '.join(self.names)}.")
        return self.names.index(name)

    def mask(self, segmentation: np.ndarray, name: str) -> np.ndarray:
        first, *others = self.values[self.index(name)]
        mask = segmentation == first
        for value in others:
            mask |= segmentation == value
        return mask

    def binarize(self, probabilities: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
        """Where each label of `probabilities` (labels, ...) is above its threshold or, among several, the largest.

        As in nnU-Net, a tie goes to the lower label.
        """
        if not self.several_classes:
            return probabilities > np.array(thresholds, np.float32).reshape(-1, *[1] * (probabilities.ndim - 1))
        best, winner = 1 - probabilities.sum(axis=0), np.zeros(probabilities.shape[1:], self.dtype)
        for value, probability in enumerate(probabilities, 1):
            winner[probability > best] = value
            np.maximum(best, probability, out=best)
        return np.stack([winner == value for value in self.painted])

    def validated(self, mask: np.ndarray, path: Path) -> np.ndarray:
        """A user's mask as integers. Floats are accepted, and 0/255 if there is only one label."""
        allowed = {0, *self.painted, *(value for values in self.values for value in values), self.ignore or 0}
        found = np.unique(mask[mask != 0]).astype(np.float64)
        if allowed == {0, 1} and np.array_equal(found, [255]):
            return (mask != 0).astype(self.dtype)
        wrong = found[~(np.isin(found.round(), list(allowed)) & (np.abs(found - found.round()) < 1e-3))]
        if len(wrong):
            shown = ", ".join(f"{value:g}" for value in wrong[:6]) + (", ..." if len(wrong) > 6 else "")
            raise UserError(
                f"{path} holds the values {shown}, but dataset.json allows only {sorted(allowed)}. Relabel the mask."
            )
        return (mask.round() if mask.dtype.kind == "f" else mask).astype(self.dtype, copy=False)
