"""A new result folder from an old one, with a calibration, other lesion options or a reader's decisions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath, as_list
from nnunet_unc.pipeline.from_result import ResultSource
from nnunet_unc.pipeline.outputs import Outputs
from nnunet_unc.pipeline.run import write_result
from nnunet_unc.results.applicability import as_applicable_to
from nnunet_unc.results.corrections.decisions import read_decisions
from nnunet_unc.results.corrections.slicer_edits import find_edits
from nnunet_unc.results.opening import open_result
from nnunet_unc.runtime.parallel import Progress, no_progress
from nnunet_unc.runtime.runner import CaseRunner


def apply(
    source: StrPath,
    output: StrPath,
    *,
    threshold: float | None = None,
    connectivity: int | None = None,
    min_lesion_voxels: int | None = None,
    max_false_share: float | None = None,
    calibration: StrPath | None = None,
    mask: StrPath | None = None,
    decisions: StrPath | Sequence[StrPath] | None = None,
    edited: StrPath | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress = no_progress,
) -> list[str]:
    """Make the masks and the tables of a result anew in another folder, and return the cases that were done now.

    With no option at all, the masks stay as they are, and the tables follow any edits that were made to them. Lesion
    options that are not given stay as they were, or become those of `calibration`. These options make the masks anew,
    so a case whose mask was edited by hand then fails. Reruns are as for `predict`.

    Args:
        source: a result folder, or an output folder of stock nnU-Net.
        output: the new result folder.
        threshold: the probability above which a voxel is in the mask.
        connectivity: the neighbours that join a lesion's voxels: 6, 18 or 26.
        min_lesion_voxels: the size below which lesions leave the mask.
        max_false_share: the least likely lesions become candidates, until at most this share of the rest is expected
            to be false. It needs a calibration.
        calibration: a file that `calibrate` wrote.
        mask: a folder of masks that are named like the cases. Only the lesions that lie within them are kept.
        decisions: the CSV that the review page saves, or those of several readers. Rejected lesions leave the masks,
            and accepted candidates join them. A finding on which readers disagree stays as it is, and is named.
        edited: a folder that `export` wrote for 3D Slicer. Each CASE.seg.nrrd in it, edited or not, becomes the mask.
        overwrite: replace results that `output` holds already.
        workers: the number of cases that are worked on at once; by default one for each core, up to 8.
        progress: is called with the number of cases that are done, and the total.
    """
    result = open_result(source)
    settings = result.run.settings
    given = {
        "threshold": threshold,
        "connectivity": connectivity,
        "min_lesion_voxels": min_lesion_voxels,
        "max_false_share": max_false_share,
    }
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    new_masks = bool(changes or calibration or mask)
    reviewed = bool(decisions) or settings.reviewed
    if edited and (new_masks or decisions):
        raise UserError("--edited replaces whole masks, so it comes on its own. Apply the rest first, and export that.")
    if new_masks and reviewed:
        raise UserError(
            "Decisions belong to the lesions that were reviewed, and cutting the masks anew would undo them. "
            "Apply the options first, review that result, then apply the decisions."
        )
    if calibration and settings.calibration:
        raise UserError(f"{source} is calibrated already. Apply the calibration to the raw result that it came from.")
    if new_masks:
        result.require_probabilities()

    fitted = as_applicable_to(result, Calibration.read(Path(calibration))) if calibration else settings.calibration
    options = fitted.lesion_options if fitted and calibration else result.thresholds.options
    maps = settings.maps if result.run.command != "stock" else [*settings.maps, "lesions"]
    roi = Path(mask) if mask else None
    outputs = Outputs.choose(result.dataset, maps, result.labels, replace(options, **changes), fitted, roi)
    decision_files = [Path(path) for path in as_list(decisions) if path]
    members = ResultSource(
        result,
        new_masks=new_masks,
        decisions=read_decisions(decision_files, result.cases, outputs.labels),
        edits=find_edits(Path(edited), result) if edited else {},
        reviewed=reviewed,
        other_inputs=[Path(path) for path in (calibration, edited, *decision_files) if path],
        check_images=bool(calibration),
    )
    return write_result(members, Path(output), outputs, CaseRunner(workers, progress=progress), overwrite=overwrite)
