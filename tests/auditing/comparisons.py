"""A reference and a prediction from plain arrays."""

from pathlib import Path

import fakes
import numpy as np

from nnunet_unc.auditing.comparison import Comparison
from nnunet_unc.auditing.evidence import gather_evidence
from nnunet_unc.evaluation.study import Reference, VoxelSet
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap


def evidence_of(reference, predicted, probabilities=None, labels=fakes.LESION, spacing=(1, 1, 1)):
    """The evidence by label, from two label maps and maybe the probability of each label."""
    scheme = LabelScheme.from_dataset(fakes.dataset_json(labels))
    grid = Grid(reference.shape, np.diag([*spacing, 1.0]), True, Path("case"))
    everywhere = VoxelSet(grid.shape)
    drawn = Reference(LabelMap(reference.astype(np.uint8), scheme), everywhere, None, [], everywhere)

    def probability(label):
        return None if probabilities is None else BoxedMap.whole(np.float32(probabilities[scheme.index(label)]))

    mask = LabelMap(predicted.astype(np.uint8), scheme)
    return gather_evidence(Comparison(grid, scheme.names, 18, drawn, mask, probability))
