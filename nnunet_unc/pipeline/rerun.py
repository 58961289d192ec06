"""What a result folder already holds of a case, and so what a rerun may do with it."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass

from nnunet_unc.errors import DamagedFileError, UserError
from nnunet_unc.io.files import sha256
from nnunet_unc.io.output_folder import OutputFolder
from nnunet_unc.results.records import CaseInputs, CaseRecord, RunRecord
from nnunet_unc.results.result import ResultFolder


def case_group(case: str) -> str:
    """Name the group of a case's files in the output folder's ledger."""
    return f"case {case}"


@dataclass(frozen=True)
class EarlierCase:
    """The state of one case's files before a run writes them.

    Attributes:
        record: the case's record, from whichever run, or None if it is missing or damaged.
        is_ours: whether any run ever wrote this case here. If not, a mask under its name is the user's.
        whole: whether the record is there and each of its files is as it was written. An edited mask counts as whole.
        user_mask: the names of the mask's files if the user made or edited it, and otherwise none.
        damaged: the names of the files that can no longer be read.
    """

    record: CaseRecord | None
    is_ours: bool
    whole: bool
    user_mask: list[str]
    damaged: list[str]

    @classmethod
    def inspect(cls, output: OutputFolder, result: ResultFolder, case: str) -> "EarlierCase":
        """Compare a case's files in `result` with their checksums, and read those that differ."""
        layout = result.layout
        group = case_group(case)
        record = None
        damaged = []
        if layout.record_path(case).is_file():
            try:
                record = CaseRecord.read(layout.record_path(case), result.run)
            except DamagedFileError:
                damaged.append(layout.name_of(layout.record_path(case)))
        checksums = record.checksums if record else {}
        missing = set(result.missing_files(case, record) if record else [])
        present = [name for name in checksums if (layout.folder / name).is_file()]
        changed = {name for name in present if sha256(layout.folder / name) != checksums[name]}

        mask_path = layout.mask_path(case)
        mask_files = [layout.name_of(path) for path in layout.with_sidecars(mask_path)]
        as_recorded = checksums.keys() >= set(mask_files) and (changed | missing).isdisjoint(mask_files)
        is_ours = bool(record or damaged or output.written(group)) or layout.members_path(case).exists()
        user_mask = []
        if mask_path.exists() and not as_recorded and not output.is_unchanged(group, mask_files):
            if is_ours and _is_damaged(result, mask_files[0]):
                damaged += mask_files
            elif record is None or _mask_changed(result, case, record):
                user_mask = mask_files
                changed -= set(mask_files)
            else:  # it was merely saved again
                changed -= set(mask_files)
        damaged += [name for name in sorted(changed) if name not in mask_files and _is_damaged(result, name)]
        return cls(record, is_ours, bool(record) and not missing and not changed, user_mask, damaged)

    def has_other_inputs(self, inputs: CaseInputs, run: RunRecord) -> bool:
        """Say whether the case was made from other inputs. Across releases, only their files can be compared."""
        if self.record is None:
            return False
        return (
            self.record.inputs != inputs if self.record.code == run.code else self.record.inputs.files != inputs.files
        )


def _is_damaged(result: ResultFolder, name: str) -> bool:
    path = result.folder / name
    image_format = result.dataset.reader.format
    if path.suffix == ".npz":
        return not zipfile.is_zipfile(path)
    if not name.endswith((result.dataset.ending, image_format.map_ending(result.dataset.ending))):
        return False
    try:
        image_format.read(path, image_format.grid(path))
    except UserError as error:
        return isinstance(error, DamagedFileError)
    return False


def _mask_changed(result: ResultFolder, case: str, record: CaseRecord) -> bool:
    """A mask that we cannot use, such as one on another grid, is the user's work all the same."""
    with suppress(UserError, OSError):
        return result.open_case(case, record).mask_changed
    return True
