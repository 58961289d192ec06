"""The accessors that a prediction in memory and a stored case share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.boxed_map import BoxedMap

MAPS = ("probability", "variance", "entropy", "mutual_information")
"""The kinds of map that a user can choose from."""
SPREAD_MAPS = ("variance", "mutual_information")
"""The maps that one member cannot give."""
MEAN_LOGIT = "mean_logit"
"""The map that an out-of-fold calibration is applied to. It exists where it says more than the probability does."""
RAW_PROBABILITY = "raw_probability"
"""The probability before a calibration changed it."""


class MapAccessors(ABC):
    """One case's maps by name. Each array is (z, y, x), and is the caller's own to change."""

    labels: LabelScheme

    @abstractmethod
    def has(self, kind: str, label: str) -> bool:
        """Say whether there is a map of a kind, such as "variance", for a label."""

    @abstractmethod
    def _load(self, kind: str, label: str) -> BoxedMap:
        """Return a map. Its values are read-only if they are kept for later calls."""

    @property
    def _mapped_labels(self) -> Sequence[str]:
        """The labels that have maps."""
        return self.labels.names

    def probability(self, label: str | None = None) -> np.ndarray:
        """Return a label's probability (z, y, x). It is recalibrated if the case is of a result with a calibration."""
        return self.map("probability", label)

    def raw_probability(self, label: str | None = None) -> np.ndarray:
        """Return a label's probability (z, y, x) as it was before any calibration."""
        return self.map(RAW_PROBABILITY, label)

    def variance(self, label: str | None = None) -> np.ndarray:
        """Return the variance (z, y, x) of the members' probabilities of a label, divided by their number."""
        return self.map("variance", label)

    def entropy(self, label: str | None = None) -> np.ndarray:
        """Return the entropy (z, y, x) of the mean probability, in nats. Exclusive labels share one map."""
        return self.map("entropy", label)

    def mutual_information(self, label: str | None = None) -> np.ndarray:
        """Return the entropy of the mean minus the mean of the members' entropies, as (z, y, x) in nats."""
        return self.map("mutual_information", label)

    def map(self, kind: str, label: str | None = None) -> np.ndarray:
        """Return a map. `kind` is the name of its subfolder in a result, such as "variance" or "entropy"."""
        image = self.boxed_map(kind, label).dense()
        return image if image.flags.writeable else image.copy()

    def boxed_map(self, kind: str, label: str | None = None) -> BoxedMap:
        """Return a map within the box outside of which it is constant, which for a small organ costs far less.

        Its values may be read-only.
        """
        is_shared = self.labels.owner(kind, self.labels.names[0]) is None
        return self._load(kind, self._mapped_labels[0] if label is None and is_shared else self._choose(label))

    def _choose(self, label: str | None) -> str:
        if label is not None:
            return self.labels.names[self.labels.index(label)]
        if len(self._mapped_labels) > 1:
            raise UserError(f"Name the label: one of {', '.join(self._mapped_labels)}.")
        return self._mapped_labels[0]
