"""One case's reference beside its prediction, on the voxels that were annotated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_unc.auditing.soft_dice import cut
from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.study import Reference
from nnunet_unc.io.images.grid import Box, Grid, enclosing_box
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.results.result import Result
from nnunet_unc.uncertainty.accessors import RAW_PROBABILITY

NEGLIGIBLE = 0.01
"""A lower probability counts as 0, so that the soft Dice does not depend on the amount of background."""


@dataclass(frozen=True)
class Comparison:
    """A reference and a prediction on one grid. Nothing is predicted where the reference has the ignore label.

    Attributes:
        labels: the labels to audit.
        connectivity: that of the lesions.
        raw_probability: loads a label's probability, or returns None if there is only the mask.
    """

    grid: Grid
    labels: Sequence[str]
    connectivity: int
    reference: Reference
    predicted: LabelMap
    raw_probability: Callable[[str], BoxedMap | None]

    @classmethod
    def read(cls, result: Result, name: str, reference_path: Path) -> "Comparison":
        """Read a case's prediction and its reference. Raises `UserError` if the mask is no longer the model's own."""
        case = result.case_for_mask(name)
        # Without probabilities, `edited` would build maps from the mask only to find that they agree with it.
        is_edited = case.edited if result.probability_labels else case.record.edited or case.mask_changed
        if is_edited:
            raise UserError(
                f"{case.mask_path} was edited or postprocessed, so it may repeat the errors of its reference. Audit "
                "the masks as they were predicted; `nnunet-unc combine` makes them anew from stock .npz files."
            )
        reference = Reference.read(reference_path, result.dataset, case.grid)
        predicted = case.label_map
        if reference.annotated.mask is not None:
            predicted = LabelMap(predicted.values * reference.annotated.mask, case.labels)

        def raw_probability(label: str) -> BoxedMap | None:
            return case.boxed_map(RAW_PROBABILITY, label) if label in result.probability_labels else None

        return cls(case.grid, result.labels, result.run.settings.connectivity, reference, predicted, raw_probability)

    def drawn(self, label: str) -> BoxedMap:
        """Return where the reference has a label, as booleans in the smallest box."""
        return _boxed(self.reference.label_map, label)

    def predicted_mask(self, label: str) -> BoxedMap:
        """Return the same for the prediction."""
        return _boxed(self.predicted, label)

    def probability(self, label: str) -> BoxedMap:
        """Return a label's probability, which is 0 outside its box. A plain mask has probabilities of 0 and 1."""
        raw = self.raw_probability(label)
        if raw is None:
            mask = self.predicted_mask(label)
            return replace(mask, values=mask.values.astype(np.float32))
        if raw.outside >= NEGLIGIBLE:
            raw = BoxedMap.whole(raw.dense())
        counts = raw.values >= NEGLIGIBLE
        if (annotated := self.reference.annotated.within(raw.box)) is not None:
            counts &= annotated
        kept = BoxedMap(raw.shape, raw.box, counts).tightened()
        return replace(kept, values=cut(raw, kept.box) * kept.values)

    def disagreement(self, label: str, box: Box | None) -> BoxedMap:
        """Return the voxels that only one of the two gives a label, within `box` or, if that is None, anywhere."""
        drawn = self.drawn(label)
        predicted = self.predicted_mask(label)
        box = box or enclosing_box([drawn.box, predicted.box])
        return BoxedMap(drawn.shape, box, cut(drawn, box) ^ cut(predicted, box)).tightened()


def _boxed(label_map: LabelMap, label: str) -> BoxedMap:
    box = label_map.box(label)
    return BoxedMap(label_map.values.shape, box, label_map.mask(label, box))
