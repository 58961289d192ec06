"""An export folder shows the cases of one result, and its note says which scan each file was exported from.

The note is written twice, however many cases there are. Files of other scans go first, and the note then names the new
scans before their files appear. A file of an unknown scan is noted only once it has been replaced. So the note is never
wrong, wherever an export stops.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from nnunet_unc.errors import DamagedFileError, UserError, name_some
from nnunet_unc.io.files import listing, read_json, sha256
from nnunet_unc.io.output_folder import OutputFolder, checksums_of
from nnunet_unc.io.slicer import POINTS_ENDING, SEGMENTATION_ENDING
from nnunet_unc.results.identity import OtherScanError, scan_code, scan_of
from nnunet_unc.results.result import Result
from nnunet_unc.results.slicer_edits import SCANS_KEY, origin_code, read_origins, recorded_scans
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
Format = Literal["slicer", "dicom-seg"]
_ENDINGS: dict[Format, tuple[str, ...]] = {"slicer": (SEGMENTATION_ENDING, POINTS_ENDING), "dicom-seg": (".dcm",)}
"""The endings of each format's files. That of the mask is first."""
_KEEP_THE_EDIT = "It was edited, and stays. Apply it to its own result and move it away, or choose another folder."


class FileGroup(NamedTuple):
    """The files of one case in one format, which are replaced together."""

    format: Format
    case: str

    @classmethod
    def of_file(cls, name: str) -> "FileGroup | None":
        """Return the group that a file of this name would belong to."""
        for format, endings in _ENDINGS.items():
            for ending in endings:
                if name.endswith(ending):
                    return cls(format, Path(name).name.removesuffix(ending))
        return None

    @property
    def key(self) -> str:
        """Its name in the ledger."""
        return f"{self.format} {self.case}"

    @property
    def mask_name(self) -> str:
        """The name of the file that holds the mask."""
        return self.case + _ENDINGS[self.format][0]

    def publish(
        self, folder: OutputFolder, stage: Path, *, damaged: Collection[str] = (), keep_earlier: bool = False
    ) -> list[Path]:
        """Move the files of a staging folder into place by `OutputFolder.commit`, and return their paths."""
        checksums = checksums_of(stage)
        folder.commit(self.key, stage, checksums, damaged=damaged, keep_earlier=keep_earlier)
        return [folder.path / name for name in checksums]


def is_damaged(path: Path) -> bool:
    """Say whether a file of Slicer is there, but is cut short or cannot be read."""
    if not path.is_file():
        return False
    try:
        if path.name.endswith(SEGMENTATION_ENDING):
            read_origins(path)
        elif path.name.endswith(POINTS_ENDING):
            read_json(path)
    except DamagedFileError:
        return True
    return False


def is_edited(folder: OutputFolder, group: FileGroup, name: str) -> bool:
    """Say whether one of a group's files is whole, and is not as it was exported."""
    path = folder.path / name
    return path.exists() and not folder.is_unchanged(group.key, [name]) and not is_damaged(path)


class ExportFolder:
    """Keeps what earlier exports have left in a folder in step with the result that is exported now.

    Raises:
        UserError: if a file of a case that the result lacks was edited. Nothing has been written then.
    """

    def __init__(self, folder: OutputFolder, result: Result, format: Format) -> None:
        self._folder = folder
        self._result = result
        self._format = format
        self._scans = dict(recorded_scans(folder.note))
        self._files = self._find_files()
        self._removed: list[str] = []
        self._set_aside: list[Path] = []
        cases = set(result.cases)
        self._leftovers = [group for group in self._files if group.case not in cases]
        edited = [name for group in self._leftovers for name in self._files[group] if is_edited(folder, group, name)]
        if edited:
            raise UserError(
                f"{folder.path} holds edited files of cases that {result.folder} does not have: {name_some(edited)}. "
                "Apply them to their own result and move them away, or choose another output folder."
            )

    def _find_files(self) -> dict[FileGroup, list[str]]:
        """List the files that the ledger knows or, where that is lost, those of the groups in the note."""
        root = self._folder.path
        written = self._folder.all_written()
        paths = [*listing(root), *root.glob("probability/*/*.dcm")] if root.is_dir() else []
        files = defaultdict(list)
        for name in sorted({*written, *(path.relative_to(root).as_posix() for path in paths)}):
            group = FileGroup.of_file(name)
            if group and (name in written or group.mask_name in self._scans) and (root / name).exists():
                files[group].append(name)
        return dict(files)

    @contextmanager
    def writing(self, runner: CaseRunner) -> Iterator[None]:
        """Take the folder for a block that writes the cases which are not among the runner's failures.

        Files of other scans are withdrawn before the block. Those of other cases go after it, if any case succeeded.
        """
        with self._folder:
            unnoted: dict[FileGroup, tuple[str, str]] = {}
            try:
                with self._folder.lock:
                    self._scans = dict(recorded_scans(self._folder.note))
                    for case in self._result.cases:
                        with runner.recording(case):
                            unnoted |= self._prepare(case)
                    self._write_note()
                self._announce("they were exported from other scans, or other predictions, of the same names")
                yield
                if len(runner.failures) < len(self._result.cases):
                    self._withdraw_leftovers()
            finally:
                self._announce("they are no part of this result")
                with suppress(OSError):  # the note is right without this, and an earlier error matters more
                    self._note_replaced(unnoted)

    def _prepare(self, case: str) -> dict[FileGroup, tuple[str, str]]:
        """Withdraw the files of other scans under a case's name, and enter its scan for the note.

        Returns:
            For a mask file whose scan is unknown, the case's scan and the file's checksum.
        """
        scan = scan_code(self._result.record(case))
        for format in reversed(_ENDINGS):  # an edit, which fails the case, must not shelter another scan's DICOM
            self._withdraw_other_scan(FileGroup(format, case), scan)
        group = FileGroup(self._format, case)
        path = self._folder.path / group.mask_name
        if path.is_file() and self._scans.get(group.mask_name) != scan:
            return {group: (scan, sha256(path))}
        self._scans[group.mask_name] = scan
        return {}

    def _withdraw_other_scan(self, group: FileGroup, scan: str) -> None:
        """Withdraw a group if its tags, or else the note, name another scan. An edit makes the case fail instead."""
        path = self._folder.path / group.mask_name
        is_segmentation = group.format == "slicer" and path.is_file()
        origins: set[str] = set()
        if is_segmentation:
            with suppress(DamagedFileError):
                origins = read_origins(path)
        scans = {scan_of(code) for code in origins} - {""} or {self._scans.get(group.mask_name, "")} - {""}
        if scans == {scan}:
            self._scans[group.mask_name] = scan
        elif is_segmentation and is_edited(self._folder, group, group.mask_name):
            mask_path = self._result.mask_path(group.case)
            if scans:
                raise OtherScanError.between(path, mask_path, _KEEP_THE_EDIT)
            if origins and origins != {origin_code(self._result.case(group.case)).partition("-")[0]}:
                raise UserError(f"{path} was exported from another mask than {mask_path}. {_KEEP_THE_EDIT}")
        elif scans:
            self._withdraw(group)

    def _withdraw(self, group: FileGroup) -> None:
        """Remove files of Slicer, unless they were changed. DICOM is kept, since an archive may hold its twin."""
        names = self._files.get(group, [])
        if group.format == "slicer":
            unchanged = [name for name in names if self._folder.is_unchanged(group.key, [name])]
            self._folder.remove(group.key, formerly=names)
            self._removed += unchanged
        else:
            self._set_aside += self._folder.withdraw(group.key, formerly=names)
        self._scans.pop(group.mask_name, None)

    def _withdraw_leftovers(self) -> None:
        for group in self._leftovers:
            self._withdraw(group)
        names = {FileGroup(format, case).mask_name for format in _ENDINGS for case in self._result.cases}
        self._scans = {name: scan for name, scan in self._scans.items() if name in names}

    def _announce(self, cause: str) -> None:
        """Name the files that were withdrawn since the last call."""
        if self._removed:
            logger.warning("Removed from %s, since %s: %s.", self._folder.path, cause, name_some(self._removed))
        if self._set_aside:
            logger.warning("Set aside, since %s: %s.", cause, name_some(self._set_aside))
        self._removed = []
        self._set_aside = []

    def _note_replaced(self, unnoted: dict[FileGroup, tuple[str, str]]) -> None:
        """Note the scans of those files of an unknown scan that this export has replaced."""
        for group, (scan, checksum) in unnoted.items():
            is_ours = self._folder.is_unchanged(group.key, [group.mask_name])
            if is_ours and sha256(self._folder.path / group.mask_name) != checksum:
                self._scans[group.mask_name] = scan
        self._write_note()

    def _write_note(self) -> None:
        with self._folder.lock:
            note = self._folder.note
            if recorded_scans(note) != self._scans:
                self._folder.write_note({**note, SCANS_KEY: self._scans})
