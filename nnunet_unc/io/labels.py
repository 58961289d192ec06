"""Labels and regions as dataset.json declares them. nnU-Net's LabelManager does the same, but imports torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError, name_some

ROI = "roi"
"""The kind of map that holds the user's region of interest, outside of which a result has no lesions."""
_WHITE = (255, 65535)
"""The foreground of a binary mask that was saved as a picture of 8 or 16 bits."""
_ROUNDING = 1e-3
"""How far from a whole number a value in a mask of floats may lie."""


@dataclass(frozen=True)
class LabelScheme:
    """The foreground labels of a dataset, in the order of the network's outputs, which are called heads.

    A label is either a class, which excludes the others, or a region, which may overlap others.

    Attributes:
        names: The name of each label.
        values: The mask values that belong to each label: one for a class, and maybe several for a region.
        region_order: The value that each region leaves in the mask (regions_class_order), or None for classes.
        ignore: The mask value of voxels that were not annotated, if the dataset has one.
    """

    names: tuple[str, ...]
    values: tuple[tuple[int, ...], ...]
    region_order: tuple[int, ...] | None = None
    ignore: int | None = None

    @classmethod
    def from_dataset(cls, dataset: Mapping[str, Any]) -> "LabelScheme":
        """Make the scheme from the content of dataset.json. Raises ValueError if nnU-Net would not take it."""
        declared = {
            name: tuple(int(v) for v in (value if isinstance(value, list | tuple) else [value]))
            for name, value in dataset["labels"].items()
        }
        ignore = declared.pop("ignore")[0] if "ignore" in declared else None
        foreground = {name: values for name, values in declared.items() if any(values)}
        if not foreground or not all(0 <= v < 2**16 for values in foreground.values() for v in values):
            raise ValueError("there must be foreground labels, with values below 65536")
        if any(len(values) > 1 for values in declared.values()):
            order = tuple(int(value) for value in dataset["regions_class_order"])
            if len(order) != len(foreground):
                raise ValueError("regions_class_order must have one entry for each region")
            return cls(tuple(foreground), tuple(foreground.values()), order, ignore)
        names: dict[tuple[int, ...], str] = {}
        for name, values in foreground.items():
            names.setdefault(values, name)  # of two names for one value, the first counts
        if sorted(names) != [(value,) for value in range(1, len(names) + 1)]:
            raise ValueError("label values must be consecutive")
        return cls(tuple(names[values] for values in sorted(names)), tuple(sorted(names)), None, ignore)

    @property
    def regions(self) -> bool:
        """Whether the labels are regions, each with a sigmoid of its own, and not classes under one softmax."""
        return self.region_order is not None

    @property
    def several_classes(self) -> bool:
        """Whether labels compete, so that the mask is an argmax and no threshold applies."""
        return not self.regions and len(self.names) > 1

    @property
    def first_head(self) -> int:
        """The number of the first foreground head. Classes have the background before it."""
        return 0 if self.regions else 1

    @property
    def heads(self) -> int:
        """The number of the network's output channels."""
        return self.first_head + len(self.names)

    @property
    def painted(self) -> tuple[int, ...]:
        """The value that each label leaves in the mask."""
        return self.region_order or tuple(value for (value,) in self.values)

    @property
    def allowed_values(self) -> set[int]:
        """All values that a mask may hold, the background's included."""
        return {0, *self.painted, *(value for values in self.values for value in values), self.ignore or 0}

    @property
    def dtype(self) -> type[np.uint8] | type[np.uint16]:
        """The data type of a mask."""
        return np.uint8 if max(self.allowed_values) < 255 else np.uint16

    def owner(self, kind: str, label: str) -> str | None:
        """Return the label under which a kind of map is stored, or None if all labels share that map.

        Classes share one entropy and one mutual information. Regions too share the `ROI`.
        """
        is_shared = kind == ROI or (kind in ("entropy", "mutual_information") and not self.regions)
        return None if is_shared else label

    def map_index(self, kind: str, label: str) -> int:
        """Return the place of a label's map among all maps of its kind. A shared map has the place 0."""
        return 0 if self.owner(kind, label) is None else self.index(label)

    def largest(self, kind: str) -> float:
        """Return the highest value that a kind of map can have. Entropy and mutual information are in nats."""
        return {"probability": 1, "variance": 0.25}.get(kind, math.log(2 if self.regions else self.heads))

    def index(self, name: str) -> int:
        """Return the place of a label in `names`, and refuse a name that is not there."""
        if name not in self.names:
            raise UserError(f"There is no label {name!r}. Choose from: {', '.join(self.names)}.")
        return self.names.index(name)

    def mask(self, segmentation: np.ndarray, name: str) -> np.ndarray:
        """Return where a label map has the label `name`, as booleans of the same shape."""
        first, *others = self.values[self.index(name)]
        mask = segmentation == first
        for value in others:
            mask |= segmentation == value
        return mask

    def validated(self, mask: np.ndarray, path: Path) -> np.ndarray:
        """Check a user's label map, and return it as `dtype`.

        Args:
            mask: Label values of any data type. If there is only one label, black and white are taken for 0 and 1.
            path: Where the mask came from, for the message that names any value that dataset.json does not allow.
        """
        allowed = self.allowed_values
        present = np.unique(mask[mask != 0]).astype(np.float64)
        if allowed == {0, 1} and len(present) == 1 and present[0] in _WHITE:
            return (mask != 0).astype(self.dtype)
        is_whole = np.isclose(present, present.round(), rtol=0, atol=_ROUNDING)
        wrong = present[~(is_whole & np.isin(present.round(), list(allowed)))]
        if len(wrong):
            shown = name_some(f"{value:g}" for value in wrong)
            raise UserError(
                f"{path} holds the values {shown}, but dataset.json allows only {sorted(allowed)}. Relabel the mask."
            )
        return (mask.round() if mask.dtype.kind == "f" else mask).astype(self.dtype, copy=False)
