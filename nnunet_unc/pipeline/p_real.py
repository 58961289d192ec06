"""The column `p_real` of a case's findings, and the mask without the lesions that are least likely to be real."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnunet_unc.calibration.file import MemberCount
from nnunet_unc.calibration.lesion_features import lesion_features
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.calibration.lsu_model import LsuModel
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components, Overlaps
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.results.applicability import Applicability
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.masks import make_mask
from nnunet_unc.uncertainty.accessors import RAW_PROBABILITY
from nnunet_unc.uncertainty.findings import Assessment
from nnunet_unc.uncertainty.moments import entropy


@dataclass(frozen=True)
class LesionJudge:
    """Applies each label's model of `p_real` to one case.

    The model judges the lesions of the mask that the probabilities give. A finding that overlaps such lesions has the
    highest of their values, so a lesion keeps its `p_real` when it is dropped, rejected or taken back.

    Attributes:
        from_mean_logits: gives a label's probability as `mean_logit_probabilities` does.
        holds: for each label, the parts of the calibration that hold for the case.
        members: those that predicted the case.
    """

    maps: CaseMaps
    from_mean_logits: Callable[[str], BoxedMap]
    thresholds: Thresholds
    holds: Mapping[str, Applicability]
    members: MemberCount

    @cached_property
    def _predicted(self) -> LabelMap:
        return make_mask(self.maps, self.thresholds)

    def _judge_lesions(self, label: str, model: LesionModel, probability: BoxedMap) -> tuple[Components, np.ndarray]:
        lesions = self._predicted.components(label, self.thresholds.options.connectivity)
        return lesions, model.lesions(lesion_features(lesions, probability, self.maps.grid))

    def mask(self) -> LabelMap:
        """Make the case's mask from its probabilities, without the lesions that `max_false_share` drops."""
        share = self.thresholds.options.max_false_share
        dropped = {}
        for label, parts in self.holds.items():
            model = parts.lesion_model
            if share is not None and isinstance(model, LesionModel) and (threshold := model.threshold(share)):
                lesions, p_real = self._judge_lesions(label, model, self.from_mean_logits(label))
                dropped[label] = lesions.select(p_real < threshold).indices
        return self._predicted.without(dropped)

    def add_p_real(self, label: str, assessment: Assessment) -> None:
        """Add the column to a label's tables, unless no model holds or the maps lack what it reads."""
        model = self.holds[label].lesion_model
        if isinstance(model, LsuModel):
            self._add_from_lsu(label, assessment, model)
        elif model and self.maps.has_all_probabilities:
            probability = self.from_mean_logits(label)
            lesions, p_real = self._judge_lesions(label, model, probability)
            for findings in (assessment.lesions, assessment.candidates):
                values = _highest_overlapping(findings.components, lesions, p_real)
                if model.candidates and (is_new := np.isnan(values)).any():
                    features = lesion_features(findings.components.select(is_new), probability, self.maps.grid)
                    values[is_new] = model.candidates(features)
                findings.table["p_real"] = values
        elif model and self.maps.earlier_assessment:
            _carry_over(self.maps.earlier_assessment(label), assessment)

    def _add_from_lsu(self, label: str, assessment: Assessment, model: LsuModel) -> None:
        lesions = assessment.lesions.table
        if model.doubt == "lsu":
            lesions["p_real"] = model(lesions)
        elif self.members.checkpoints < self.members.members:
            entropies = self._entropy_of_probability(label, assessment.lesions.components)
            if entropies is not None:
                lesions["p_real"] = model(lesions.assign(mean_entropy=entropies))
        elif self.maps.has("entropy", label):
            if lesions["mean_entropy"].isna().all():  # the result does not store the map
                assessment.measure("entropy", self.maps.boxed_map("entropy", label))
            lesions["p_real"] = model(lesions)

    def _entropy_of_probability(self, label: str, lesions: Components) -> np.ndarray | None:
        """Return each lesion's mean entropy as a checkpoint alone has it: that of the probability, not of its views."""
        maps = self.maps
        competing = maps.labels.names if maps.labels.several_classes else [label]
        if not all(maps.has("probability", name) for name in competing):
            return None
        foreground = np.array([maps.boxed_map(RAW_PROBABILITY, name).at(lesions.indices) for name in competing])
        return lesions.means(entropy(np, foreground, regions=maps.labels.regions)[0])


def _highest_overlapping(components: Components, known: Components, p_real: np.ndarray) -> np.ndarray:
    """Return for each component the highest `p_real` of the `known` ones that it overlaps, or NaN if there is none."""
    values = np.full(len(components), np.nan)
    overlaps = Overlaps.between(components, known)
    np.fmax.at(values, overlaps.predicted_index, p_real[overlaps.reference_index])
    return values


def _carry_over(earlier: Assessment, assessment: Assessment) -> None:
    """Give findings the `p_real` that they had in a result which stores too few maps to compute it again."""
    if "p_real" not in earlier.lesions.table:
        return
    for findings in (assessment.lesions, assessment.candidates):
        as_lesion, as_candidate = (
            _highest_overlapping(findings.components, known.components, known.table["p_real"].to_numpy())
            for known in (earlier.lesions, earlier.candidates)
        )
        findings.table["p_real"] = np.where(np.isnan(as_lesion), as_candidate, as_lesion)
