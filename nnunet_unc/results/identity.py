"""A case is its input, not its name. This ties images, verdicts, decisions, edits and exports to the predicted scan.

Whatever leaves a result and comes back carries a check code `CONTENT-SCAN`. Its first part is a hash of what the reader
saw, such as the mask. Its second part is the `scan_code`, which codes that were saved by releases up to 0.3.1 lack.
"""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest, sha256
from nnunet_unc.io.images.base import ImageFormat
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.records import CaseRecord, RunRecord
from nnunet_unc.results.result import Result

logger = logging.getLogger(__name__)
_CODE_DIGITS = 10


class OtherScanError(UserError):
    """A file has the name of a case, but belongs to another scan than the one that was predicted."""

    @classmethod
    def between(cls, file: object, mask_path: Path, remedy: str) -> "OtherScanError":
        """Return the error that names the file, and the mask of the case that it was taken for."""
        return cls(f"{file} belongs to another scan than {mask_path}, although the case has the same name. {remedy}")


def image_checksums(files: Iterable[Path], image_format: ImageFormat) -> list[str]:
    """Return one checksum for each image. It covers the files beside a header that hold its voxels or its spacing."""
    checksums = [[sha256(file) for file in (path, *image_format.companions(path))] for path in files]
    return [parts[0] if len(parts) == 1 else digest(parts) for parts in checksums]


def require_predicted_images(result: Result, case: str, record: CaseRecord, files: Mapping[int, Path]) -> None:
    """Raise `OtherScanError` unless these files, by channel number, are those that a case was predicted from.

    Stock nnU-Net records no checksums, so any image passes for its output.
    """
    for number, recorded in enumerate(record.images):
        if number not in files:
            continue
        path = files[number]
        (found,) = image_checksums([path], result.dataset.reader.format)
        if recorded != found and recorded != sha256(path):  # up to format 3, the checksum was that of the header alone
            raise OtherScanError(
                f"{path} is not the image that {result.mask_path(case)} was predicted from: its checksum differs. "
                "Name the folder of that very file with --images, or predict this one."
            )


def scan_code(record: CaseRecord) -> str:
    """Hash a case's images or, where those are unknown, the predictions that it was made from."""
    return digest(record.images or record.inputs.files)[:_CODE_DIGITS]


def scan_codes(results: Sequence[Result], cases: Iterable[str]) -> dict[str, str]:
    """Return the `scan_code` of each case in the first of `results` that has finished it. Other cases are left out."""
    codes: dict[str, str] = {}
    for case, result in itertools.product(cases, results):
        if case not in codes:
            with suppress(UserError, OSError):
                codes[case] = scan_code(result.record(case))
    return codes


def is_other_scan(earlier: CaseRecord, later: CaseRecord) -> bool:
    """Say whether two records of one name are known to be of different images."""
    # Up to format 3, `images` had the checksums of the input files, which differ from these for a detached header.
    is_known = bool(earlier.images and later.images)
    return is_known and earlier.images not in (later.images, later.inputs.files)


def keeps_identity(earlier: CaseRecord, later: CaseRecord, run: RunRecord) -> bool:
    """Say whether a case that `run` makes again takes over the `images` of its predecessor, and so its `scan_code`.

    The images of a stock folder may have come or gone since, but the same probabilities are of the same scan. Plain
    masks are not: all empty ones look alike.
    """
    is_from_stock_probabilities = run.command == "combine" and not run.settings.from_masks
    return is_from_stock_probabilities and earlier.inputs.files == later.inputs.files


def check_code(content_code: str, record: CaseRecord) -> str:
    """Tie the hash of something that leaves a result to the scan of its case."""
    return f"{content_code}-{scan_code(record)}"


def scan_of(code: str) -> str:
    """Return the `scan_code` within a check code, or "" if it has none."""
    return code.partition("-")[2]


def fits(saved: str, expected: str, *, file: object, mask_path: Path, remedy: str) -> bool:
    """Say whether a check code that comes back is about the content that the `expected` one is about.

    Args:
        file: where the saved code stands.
        mask_path: the mask of the case that it is taken for.
        remedy: what to do if it is of another scan.

    Raises:
        OtherScanError: if it is of another scan.
    """
    if scan_of(saved) not in ("", scan_of(expected)):
        raise OtherScanError.between(file, mask_path, remedy)
    return saved.partition("-")[0] == expected.partition("-")[0]


def warn_if_untied(saved: Iterable[str], case: CaseResult, file: object) -> None:
    """Warn if nothing ties a file to a case: its codes name no scan, and all empty masks look alike."""
    if not any(map(scan_of, saved)) and not case.label_map.values.any():
        logger.warning(
            "%s does not record its scan, and %s is empty, so only the name ties the two. Check that they are of the "
            "same patient.",
            file,
            case.mask_path,
        )
