"""The one pass of `explain` over a case: from its files to its lesions' features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from nnunet_unc.evaluation.study import Reference
from nnunet_unc.interpret.appearance import CaseImages, CohortAxes
from nnunet_unc.interpret.cache import Cache
from nnunet_unc.interpret.inputs import InputFiles
from nnunet_unc.interpret.location.locator import Locator, Registration
from nnunet_unc.interpret.location.structures import location_table
from nnunet_unc.interpret.options import AppearanceOptions
from nnunet_unc.io.images.volume import Volume
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.results.result import Result


@dataclass(frozen=True)
class LesionFeatures:
    """The lesions of one label, in one case of one run.

    Attributes:
        features: a row for each lesion number, and a column for each feature.
        measures: the same rows, with the columns of lesions.csv, the `structure`, and with a reference `iou_adj`.
        case_scores: the case's row of cases.csv, and its `mean_entropy`.
    """

    features: pd.DataFrame
    measures: pd.DataFrame
    case_scores: dict[str, float]


@dataclass(frozen=True)
class CaseFeatures:
    """All that `explain` takes from one case.

    Attributes:
        lesions: its lesions, by run and label.
        registration: where it lies in the atlas' space, or None without an atlas.
        image_id: checksums of its voxels' files, by which a copy under another name is recognised.
        edited_in: the runs in which its mask was edited by hand.
    """

    lesions: dict[tuple[str, str], LesionFeatures]
    registration: Registration | None
    image_id: tuple[str, ...]
    edited_in: list[str]


@dataclass(frozen=True, kw_only=True)
class Extractor:
    """Computes the features of a case's lesions. It may be sent to other processes.

    Attributes:
        files: the images, references and masks.
        labels: the labels whose lesions are described.
        options: how appearance is described.
        locator: how lesions are located, or None to leave that out.
        channel: the number of the channel that is registered and shown.
        axes: the axes along which appearance is described.
        cache: where appearance and registrations are kept. Location and `iou_adj` are quick, and never cached.
    """

    files: InputFiles
    labels: Sequence[str]
    options: AppearanceOptions
    locator: Locator | None
    channel: int
    axes: CohortAxes
    cache: Cache

    def __call__(self, name: str, results: Mapping[str, Result]) -> CaseFeatures:
        """Describe the lesions of the case `name` in each of `results`, which are by run."""
        grid = next(iter(results.values())).grid(name)
        scan = CaseImages(name, grid, files=self.files, options=self.options, axes=self.axes, cache=self.cache)
        registration = None
        if self.locator:
            head_key = [scan.key, self.channel]
            registration = self.locator.locate(name, lambda: scan.channels[self.channel], head_key, self.cache)
        reference = None
        if name in self.files.references:
            reference = Reference.read(self.files.references[name], self.files.dataset, grid)

        described = {}
        edited_in = []
        for run, result in results.items():
            case = result.case(name)
            if case.edited:
                edited_in.append(run)
            for label in self.labels:
                assessment = case.assessment(label)
                lesions = assessment.lesions.components
                measures = assessment.lesions.table
                numbers = Volume(lesions.volume(), case.grid).aligned_to(grid).voxels
                features = scan.appearance(numbers)
                if self.locator and registration:
                    transform = None if registration.problem else registration.transform
                    features = features.join(location_table(lesions, case.grid, self.locator.atlas, transform))
                    measures = measures.assign(structure=features.pop("structure"))
                if reference is not None:
                    connectivity = case.thresholds.options.connectivity
                    true_lesions = reference.label_map.components(label, connectivity)
                    measures = measures.join(
                        match_lesions(Components.of_numbers(numbers), true_lesions, reference.annotated.mask).predicted
                    )
                case_scores = assessment.case | {"mean_entropy": assessment.mean_entropy}
                described[run, label] = LesionFeatures(features, measures, case_scores)
        return CaseFeatures(described, registration, scan.image_id, edited_in)
