"""Which model's folds predicted the training cases of a calibration, so that its ensemble is known again."""

from collections.abc import Collection, Mapping
from typing import Any

from nnunet_unc.io.files import digest
from nnunet_unc.io.json_model import Part
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.settings import PROBABILITY_OPTIONS, EnsembleOptions


class TrainingModel(Part):
    """Hashes of what an out-of-fold prediction shares with a prediction of new scans by the same model.

    Attributes:
        checkpoints: that of all folds' checkpoints, or None if those are unknown.
        plans: that of plans.json, which is compared where checkpoints are unknown.
        settings: that of the options that shape a fold's probability and differ from stock nnU-Net's.
    """

    checkpoints: str | None
    plans: str
    settings: str

    @classmethod
    def of(cls, checkpoints: Collection[str], dataset: Dataset, settings: Mapping[str, Any]) -> "TrainingModel":
        """Describe a result by its checkpoints' checksums, of which there may be none, its dataset and its settings."""
        return cls(
            checkpoints=digest(sorted(set(checkpoints))) if checkpoints else None,
            plans=digest(dataset.plans),
            settings=digest(_unusual_options(settings)),
        )

    def has_weights(self, checkpoints: Collection[str], dataset: Dataset) -> bool:
        """Say whether a result is of this model, as far as can be told."""
        other = TrainingModel.of(checkpoints, dataset, {})
        if self.checkpoints and other.checkpoints:
            return self.checkpoints == other.checkpoints
        return self.plans == other.plans

    def has_settings(self, settings: Mapping[str, Any]) -> bool:
        """Say whether a result's folds were run as this model's were."""
        return self.settings == digest(_unusual_options(settings))


def _unusual_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """How the folds are averaged says nothing about one fold. Results of formats 1 and 2 have `fast`."""
    usual = EnsembleOptions()
    names = [name for name in (*PROBABILITY_OPTIONS, "fast") if name in settings and name != "average"]
    return {name: settings[name] for name in names if settings[name] != getattr(usual, name)}
