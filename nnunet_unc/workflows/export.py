"""Take a result to the tools where masks are edited and kept: 3D Slicer, and archives that hold DICOM."""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.exporters.slicer import MAX_DOUBTFUL, file_names, write_slicer_files
from nnunet_unc.io.files import StrPath
from nnunet_unc.parallel import Progress, default_workers, no_progress, run_cases
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.opening import open_result
from nnunet_unc.results.output_folder import OutputFolder, checksums_of
from nnunet_unc.results.result import Result

logger = logging.getLogger(__name__)
DEFAULT_DOUBTFUL = 20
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
        output: the folder for the files. Files of Slicer that were edited there stay as they are.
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

    run, failures = open_result(result), dict[str, str]()
    folder = OutputFolder(output, "export", [*run.input_folders, source, images], task=[format, run.run.id])

    def write_all(write: Callable[[str], list[Path]], cases: list[str]) -> FilesByCase:
        if not cases:
            return {}
        with folder:
            return run_cases(write, cases, failures, default_workers(workers), progress)

    if format == "slicer":
        count = DEFAULT_DOUBTFUL if max_doubtful is None else max_doubtful
        if not 0 <= count <= MAX_DOUBTFUL:
            raise UserError(f"--max-doubtful must be from 0 to {MAX_DOUBTFUL}, not {count}.")
        files = write_all(lambda case: _write_for_slicer(run, case, folder, count), run.cases)
    else:
        _check_dicom_request(run, source, probability=probability)
        from nnunet_unc.exporters.dicom import DicomExporter

        with warnings.catch_warnings():  # both libraries remark on every value of a header that breaks the standard
            warnings.filterwarnings("ignore", module="pydicom|highdicom")
            exporter = DicomExporter(
                ResultImages.find(run, images), Path(source or ""), failures, probability=probability
            )
            files = write_all(lambda case: _publish(folder, f"dicom-seg {case}", case, exporter.write), exporter.cases)
        if exporter.unchecked:
            logger.warning(
                "The images of %d case(s) are not at hand, so only their position says which series they came from. "
                "Another patient's series can have the same. Give the images with --images to compare the pixels.",
                len(exporter.unchecked),
            )
    if not files:
        causes = "".join(f"\n  {case}: {cause}" for case, cause in sorted(failures.items()))
        raise UserError(f"None of the {len(run.cases)} case(s) can be exported.{causes}")
    if failures:
        raise CasesFailedError(failures)
    return files


def _check_dicom_request(result: Result, source: StrPath | None, *, probability: bool) -> None:
    if not find_spec("highdicom"):
        raise UserError("--format dicom-seg needs highdicom. Install nnunet-unc with the extra `dicom`.")
    if not source:
        raise UserError("A DICOM SEG refers to the series that the image came from. Name its folder with --source.")
    if probability and not result.probability_labels:
        result.require_probabilities()


def _write_for_slicer(result: Result, case: str, folder: OutputFolder, max_doubtful: int) -> list[Path]:
    """Write a case's two files, unless its segmentation was edited: `apply` must still find that where it was."""
    group, names = f"slicer {case}", file_names(case)
    segmentation = folder.path / names[0]
    if segmentation.exists() and not folder.is_unchanged(group, names[:1]):
        logger.warning("%s was edited, and stays as it is. Move it away to export the case again.", segmentation)
        return [folder.path / name for name in names if (folder.path / name).exists()]
    return _publish(folder, group, case, partial(write_slicer_files, result, max_doubtful=max_doubtful))


def _publish(folder: OutputFolder, group: str, case: str, write: Callable[[str, Path], None]) -> list[Path]:
    """Let `write` put a case's files into a staging folder, move them into place together, and return their paths."""
    with folder.staging() as stage:
        write(case, stage)
        checksums = checksums_of(stage)
        folder.commit(group, stage, checksums)
    return [folder.path / name for name in checksums]
