"""Take a result to the tools where masks are edited and kept: 3D Slicer, and archives that hold DICOM."""

import logging
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nnunet_unc.errors import UserError
from nnunet_unc.exporters.folder import ExportFolder
from nnunet_unc.exporters.slicer import MAX_DOUBTFUL, export_for_slicer
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.output_folder import OutputFolder
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.opening import open_result
from nnunet_unc.results.result import Result
from nnunet_unc.runtime.parallel import (
    Processes,
    Progress,
    no_progress,
)
from nnunet_unc.runtime.runner import CaseRunner

if TYPE_CHECKING:
    from nnunet_unc.exporters.dicom.export import DicomExporter

logger = logging.getLogger(__name__)
DEFAULT_DOUBTFUL = 20
_MIN_SERIES_FOR_PROCESSES = 10
"""pydicom holds the GIL for about half a second a case, so processes repay their start sooner than elsewhere."""
FilesByCase = dict[str, list[Path]]


def export(
    result: StrPath,
    output: StrPath,
    *,
    format: Literal["slicer", "dicom-seg"],
    max_doubtful: int | None = None,
    source: StrPath | None = None,
    images: StrPath | None = None,
    probability: bool = False,
    workers: int | None = None,
    progress: Progress = no_progress,
) -> FilesByCase:
    """Write the masks of a result as files of 3D Slicer, or as DICOM SEG.

    Args:
        result: a result folder, or an output folder of stock nnU-Net.
        output: the folder for the files. Files of Slicer that were edited there stay as they are. What an earlier
            export wrote for other cases or scans is removed or, if it is DICOM, moved to set_aside/.
        format: "slicer" writes CASE.seg.nrrd and the point list CASE.mrk.json; `apply` takes the edited files back.
            "dicom-seg" writes CASE.dcm, and needs the extra `dicom`.
        max_doubtful: for Slicer, how many lesions and candidates of a case get a segment and a point; by default 20.
        source: for DICOM, a folder that holds the series that the images were converted from, at any depth.
        images: for DICOM, the folder of the converted images, whose voxels are compared with the series' pixels; by
            default where they were when they were predicted.
        probability: for DICOM, write probability/LABEL/CASE.dcm too.
        workers: the number of cases that are written at once; by default one for each core, up to 8.
        progress: is called with the number of cases that are done, and the total.

    Returns:
        The paths of each case's files.

    Raises:
        CasesFailedError: at the end, if some cases could not be exported, such as those that fit no series.
    """
    if format not in ("slicer", "dicom-seg"):
        raise UserError(f"There is no format {format!r}. Choose slicer or dicom-seg.")
    if format == "slicer" and (source or images or probability):
        raise UserError("--source, --images and --probability belong to --format dicom-seg. Leave them out.")
    if format == "dicom-seg" and max_doubtful is not None:
        raise UserError("--max-doubtful belongs to --format slicer. Leave it out.")

    opened = open_result(result)
    folder = OutputFolder(output, "export", [*opened.input_folders, source, images], task=[format, opened.run.id])
    with CaseRunner(workers, progress=progress) as runner:
        if format == "slicer":
            files = _to_slicer(opened, folder, runner, DEFAULT_DOUBTFUL if max_doubtful is None else max_doubtful)
        else:
            files = _to_dicom(opened, folder, runner, source=source, images=images, probability=probability)
    runner.require_any(files, "exported")
    runner.raise_failures()
    return files


def _to_slicer(result: Result, folder: OutputFolder, runner: CaseRunner, max_doubtful: int) -> FilesByCase:
    """Write each case's segmentation and point list."""
    if not 0 <= max_doubtful <= MAX_DOUBTFUL:
        raise UserError(f"--max-doubtful must be from 0 to {MAX_DOUBTFUL}, not {max_doubtful}.")
    with ExportFolder(folder, result, "slicer").writing(runner):
        cases = [case for case in result.cases if case not in runner.failures]
        return runner.run(partial(export_for_slicer, result, folder, max_doubtful), cases)


def _to_dicom(
    result: Result,
    folder: OutputFolder,
    runner: CaseRunner,
    *,
    source: StrPath | None,
    images: StrPath | None,
    probability: bool,
) -> FilesByCase:
    """Write the SEG files of each case whose series is found below `source`."""
    if not find_spec("highdicom"):
        raise UserError("--format dicom-seg needs highdicom. Install nnunet-unc with the extra `dicom`.")
    if not source:
        raise UserError("A DICOM SEG refers to the series that the image came from. Name its folder with --source.")
    if probability and not result.probability_labels:
        result.require_probabilities()
    from nnunet_unc.exporters.dicom.export import DicomExporter

    export_folder = ExportFolder(folder, result, "dicom-seg")
    scans = ResultImages.find(result, images)
    with warnings.catch_warnings():
        _silence_dicom_libraries()
        exporter = DicomExporter(scans, Path(source), runner, probability=probability)
        local = Processes(runner.count) if len(exporter.cases) >= _MIN_SERIES_FOR_PROCESSES else runner.count
        with export_folder.writing(runner):
            cases = [case for case in exporter.cases if case not in runner.failures]
            written = runner.run(partial(_write_as_dicom, exporter, folder), cases, local=local)
    if unchecked := [case for case, (_, was_compared) in written.items() if not was_compared]:
        logger.warning(
            "The images of %d case(s) are not at hand, so only their position says which series they came from. "
            "Another patient's series can have the same. Give the images with --images to compare the pixels.",
            len(unchecked),
        )
    return {case: files for case, (files, _) in written.items()}


def _write_as_dicom(exporter: "DicomExporter", folder: OutputFolder, case: str) -> tuple[list[Path], bool]:
    """Return the paths of a case's files, and whether its pixels were compared with those of its series."""
    _silence_dicom_libraries()  # a worker process has filters of its own
    return exporter.export(case, folder)


def _silence_dicom_libraries() -> None:
    """Both remark on every value of a header that breaks the standard."""
    warnings.filterwarnings("ignore", module="pydicom|highdicom")
