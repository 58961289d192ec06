"""What a report says of one run and one label: for each case, and pooled over the cases."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from nnunet_unc.calibration.reliability import CANDIDATE_FLOOR, Reliability, reliability
from nnunet_unc.evaluation.overlap import Overlap
from nnunet_unc.evaluation.summaries import Distribution, Estimate, jackknife

REGIONS = ("all", "candidates")


@dataclass(frozen=True)
class CaseScore:
    overlap: Overlap
    regions: Mapping[str, Reliability]


def score_runs(
    masks: Sequence[np.ndarray],
    probabilities: Sequence[np.ndarray],
    reference: np.ndarray,
    annotated: np.ndarray | None,
    voxel_ml: float,
) -> list[CaseScore]:
    """Score several runs on one case and label. Voxels that are not `annotated` are left out.

    The candidates are the union over the runs: a run could otherwise flatter itself by having more of them.
    """
    candidates = reduce(operator.or_, (probability >= np.float32(CANDIDATE_FLOOR) for probability in probabilities))
    if annotated is not None:
        candidates, masks = candidates & annotated, [mask & annotated for mask in masks]
    regions = dict(zip(REGIONS, (annotated, candidates), strict=True))
    return [
        CaseScore(
            Overlap.of(mask, reference, voxel_ml),
            {name: reliability(probability, reference, mask=region) for name, region in regions.items()},
        )
        for mask, probability in zip(masks, probabilities, strict=True)
    ]


@dataclass(frozen=True)
class CohortScore:
    run: str
    label: str
    cases: Mapping[str, CaseScore]

    def pooled(self, region: str) -> Reliability:
        return reduce(operator.add, (case.regions[region] for case in self.cases.values()))

    def ece(self, region: str) -> Estimate:
        pooled, parts = self.pooled(region), [case.regions[region] for case in self.cases.values()]
        return jackknife(pooled.ece, [(pooled - part).ece for part in parts if part.counts.any()], 1)

    @property
    def reference_outside_candidates(self) -> float:
        total, inside = (int(self.pooled(region).positives.sum()) for region in REGIONS)
        return 1 - inside / total if total else math.nan

    @property
    def dice(self) -> Distribution:
        return Distribution.of([case.overlap.dice for case in self.cases.values()], ceiling=1)

    @property
    def volume_unit(self) -> str:
        return "voxels" if any(math.isnan(case.overlap.voxel_ml) for case in self.cases.values()) else "ml"

    @property
    def avd(self) -> Distribution:
        return Distribution.of([getattr(case.overlap, f"avd_{self.volume_unit}") for case in self.cases.values()])
