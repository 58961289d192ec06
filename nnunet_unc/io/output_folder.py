"""The one owner of output folders. Every command writes through `OutputFolder`, which holds these rules:

- A command writes only into a folder that is empty or that the same command made, and never over an input.
- Files are written to a hidden staging folder. They replace their predecessors only once all of them are complete.
- A file is deleted or replaced only if its checksum shows that we wrote it and nobody changed it. Any other file that
  is in the way moves to `set_aside/`.
- Processes that share a folder take turns to move their files in, and one with a different task is refused.
"""

import errno
import itertools
import logging
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from nnunet_unc.errors import DamagedFileError, UserError
from nnunet_unc.io.files import StrPath, atomic, digest, listing, read_json, sha256, write_json
from nnunet_unc.io.ledger import Ledger

logger = logging.getLogger(__name__)
RUN_FILE = "run.json"
"""The file that describes a result folder. It names the command that made the folder."""
SET_ASIDE = "set_aside"
"""The subfolder for files that were in the way, and must not be lost."""
_STATE = ".nnunet-unc"
_MARKER = ".nnunet-unc.json"
_LEDGER = "written"
_IN_USE = "in_use"
_BLOCK = 2**20


def checksums_of(folder: Path) -> dict[str, str]:
    """Return the checksum of every file below a folder, by its path within the folder."""
    return {path.relative_to(folder).as_posix(): sha256(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def read_note(folder: Path) -> dict[str, Any]:
    """Return what an output folder's marker file says, or nothing if that is missing or damaged."""
    if (folder / _MARKER).is_file():
        with suppress(DamagedFileError):
            return dict(read_json(folder / _MARKER))
    return {}


def shared_note(folder: Path) -> Mapping[str, Any]:
    """Return the same, and parse each version of the file only once. This is for a look-up in every case."""
    if not (folder / _MARKER).is_file():
        return {}
    status = (folder / _MARKER).stat()
    return _note_of_version(folder.absolute(), (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(1)
def _note_of_version(folder: Path, version: tuple[int, ...]) -> Mapping[str, Any]:
    return read_note(folder)


def read_written(folder: Path) -> dict[str, set[str]]:
    """Return the checksums under which each file of an output folder was committed, for any group."""
    written: dict[str, set[str]] = {}
    for entry in Ledger(folder / _STATE / _LEDGER).entries():
        for name, checksums in entry.items():
            written.setdefault(name, set()).update(checksums)
    return written


class OutputFolder:
    """The folder that a command writes to. Creating this object only checks; entering it as a context takes the folder.

    Args:
        path: the folder, which need not exist.
        command: the command that writes, such as "report".
        inputs: the files and folders that the command reads. None is passed over.
        task: JSON data that say what is being made. Only processes with equal tasks may write at the same time.

    Raises:
        UserError: if the folder is an input, or holds files that `command` did not make.
    """

    def __init__(self, path: StrPath, command: str, inputs: Iterable[StrPath | None] = (), task: Any = None) -> None:
        self.path = Path(path)
        self.command = command
        self._state = self.path / _STATE
        self._ledger = Ledger(self._state / _LEDGER)
        self._work = self._state / "work" / f"{digest(task)[:16]}-{uuid.uuid4().hex[:16]}"
        self._inputs = _resolve_inputs(Path(each) for each in inputs if each)
        if self.path.resolve() in self._inputs:
            raise UserError(f"{self.path} is an input of this command. Choose another output folder.")
        self._check_owner()

    def __getstate__(self) -> dict[str, Any]:
        """A worker of a cluster takes locks of its own."""
        return {name: value for name, value in vars(self).items() if name not in ("lock", "_on_exit")}

    @property
    def note(self) -> dict[str, Any]:
        """What the folder's marker file says: the `command` that owns it, and whatever that noted."""
        return read_note(self.path)

    def write_note(self, note: Mapping[str, Any]) -> None:
        """Mark the folder as this command's, with JSON data for its later runs."""
        write_json(self.path / _MARKER, {**note, "command": self.command})

    def _check_owner(self) -> None:
        is_used = self.path.exists() and bool(listing(self.path))  # first, since another process marks before it writes
        owner = self.note.get("command")
        if owner is None and (self.path / RUN_FILE).is_file():  # format 1 has no marker, and a copy may have lost it
            try:
                run = read_json(self.path / RUN_FILE)
            except DamagedFileError:
                raise UserError(
                    f"{self.path / RUN_FILE} is damaged, and nothing else says which command made this folder. "
                    "Choose a new or empty output folder."
                ) from None
            if not isinstance(run, dict) or "nnunet-unc" not in run.get("versions", ()):
                raise UserError(f"{self.path / RUN_FILE} was not written by nnunet-unc. Choose another folder.")
            owner = run.get("command")
        if not is_used or owner == self.command:
            return
        if owner is not None:
            raise UserError(
                f"{self.path} holds the output of `nnunet-unc {owner}`, which `{self.command}` did not make and does "
                "not replace. Choose a new or empty output folder."
            )
        if not (self.path / _MARKER).is_file():  # a marker that is merely damaged is written again
            raise UserError(
                f"{self.path} holds files that `nnunet-unc {self.command}` did not make. "
                "Choose a new or empty output folder."
            )

    @cached_property
    def lock(self) -> FileLock:
        """Held by whoever changes the folder's visible files. A thread that holds it may take it again."""
        return FileLock(self._state / "lock")

    def __enter__(self) -> Self:
        self._work.parent.mkdir(parents=True, exist_ok=True)
        with self.lock, ExitStack() as stack:
            self._check_owner()
            self._clear_abandoned_work()
            self.write_note(self.note)
            self._work.mkdir()
            stack.callback(shutil.rmtree, self._work, ignore_errors=True)
            stack.enter_context(FileLock(self._work / _IN_USE))
            self._on_exit = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self._on_exit.close()

    def _clear_abandoned_work(self) -> None:
        """A process holds the lock in its work folder for as long as it lives, so a free one was left by a kill."""
        for work in self._work.parent.iterdir():
            try:
                with FileLock(work / _IN_USE, timeout=0):
                    pass
            except Timeout:
                if work.name.partition("-")[0] != self._work.name.partition("-")[0]:
                    raise UserError(
                        f"Another nnunet-unc command is writing something else to {self.path}. "
                        "Wait for it to end, or choose another output folder."
                    ) from None
            else:
                (work / _IN_USE).unlink(missing_ok=True)
                shutil.rmtree(work, ignore_errors=True)

    @property
    def scratch(self) -> Path:
        """A hidden folder on the output's disk for temporary files, which goes when the command ends."""
        return self._work

    @property
    def waiting(self) -> Path:
        """A hidden folder for finished work that cannot be committed yet. It outlives the command."""
        return self._state / "waiting"

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield a new, hidden folder in which to write files for `commit`."""
        with tempfile.TemporaryDirectory(dir=self._work) as stage:
            yield Path(stage)

    def written(self, group: str) -> list[str]:
        """List the names of the files that were last committed for a group."""
        return list(self._ledger.read(group))

    def all_written(self) -> dict[str, set[str]]:
        """Return the checksums under which each file was committed, for any group."""
        return read_written(self.path)

    def is_unchanged(self, group: str, names: Collection[str]) -> bool:
        """Say whether all these files are there, exactly as they were committed for `group`."""
        known = self._ledger.read(group)
        return all((self.path / name).is_file() and sha256(self.path / name) in known.get(name, ()) for name in names)

    def publish(
        self,
        files: Mapping[str, bytes],
        group: str = "page",
        *,
        stage: Path | None = None,
        formerly: Collection[str] = (),
        keep_earlier: bool = False,
    ) -> None:
        """Write files whose content is in memory, given by name, and `commit` them with any that `stage` holds.

        With `keep_earlier`, all of the group's earlier files are set aside together, so that a page keeps its pictures.
        """
        with nullcontext(stage) if stage else self.staging() as stage:
            for name, content in files.items():
                (stage / name).write_bytes(content)
            # The first release listed a page's files in the marker, without checksums.
            listed = set(self.note.get("files", [])) & {path.name for path in listing(self.path)}
            formerly = [*formerly, *sorted(listed)]
            checksums = checksums_of(stage)
            with self.lock:
                if keep_earlier:
                    _announce_set_aside(self.withdraw(group, formerly=formerly))
                self.commit(group, stage, checksums, formerly=formerly, delete_last=True)
            self.write_note({key: value for key, value in self.note.items() if key != "files"})

    def remove(self, group: str, *, formerly: Collection[str] = ()) -> None:
        """Remove a group's files, by the rules of `commit`."""
        self.commit(group, self._work, {}, formerly=formerly)

    def withdraw(self, group: str, *, formerly: Collection[str] = ()) -> list[Path]:
        """Move all of a group's files to one `set_aside/N/`, and return their new paths for the caller to announce."""
        with self.lock:
            names = [name for name in dict.fromkeys([*formerly, *self.written(group)]) if (self.path / name).exists()]
            self.refuse_inputs(names)
            moved = self._set_aside(names, self.path / SET_ASIDE)
            self.remove(group, formerly=names)
        return moved

    def commit(
        self,
        group: str,
        stage: Path,
        checksums: Mapping[str, str],
        *,
        formerly: Collection[str] = (),
        keep: Collection[str] = (),
        damaged: Collection[str] = (),
        keep_earlier: bool = False,
        delete_last: bool = False,
    ) -> None:
        """Move staged files into place as the new files of a group, and remove the group's other files.

        Args:
            group: names the files that are replaced together, such as one case's.
            stage: the folder from `staging` that holds the new files.
            checksums: their checksums by name, as `checksums_of` gives them. They are moved in this order.
            formerly: more names that the group had, from a release or a copy without a ledger.
            keep: names that stay as they are, whether or not there is a new file for them.
            damaged: names whose present files are known to be unreadable. They are put out of sight.
            keep_earlier: set aside even the files that are ours and unchanged.
            delete_last: remove the other files only after all new ones are in place, as a page needs its pictures.
                Otherwise they go before the last new file, which may say that the group is finished.
        """
        with self.lock:
            if not (self._work / _IN_USE).exists():
                raise UserError(f"{self._work} was removed while it was in use. Run the command again.")
            known = self._ledger.read(group)
            names = [name for name in dict.fromkeys([*checksums, *known, *formerly]) if name not in keep]
            self.refuse_inputs(names)

            set_aside = []
            for name in names:
                path = self.path / name
                if not path.exists() or (name in checksums and loses_nothing(path, stage / name)):
                    continue
                if name in damaged:
                    (moved_to,) = self._set_aside([name], self._state / "damaged")
                    logger.warning("%s was damaged and is made again. What was left of it is in %s.", path, moved_to)
                elif keep_earlier or not path.is_file() or sha256(path) not in known.get(name, ()):
                    set_aside += self._set_aside([name], self.path / SET_ASIDE)
            _announce_set_aside(set_aside)

            entry = {name: {checksum} for name, checksum in checksums.items()}
            during = {name: known.get(name, set()) | entry.get(name, set()) for name in [*known, *entry]}
            if during != known:
                self._ledger.write(group, during)
            last = [] if delete_last else list(checksums)[-1:]
            for name in [*(name for name in names if name not in last), *(name for name in last if name in names)]:
                if name in checksums:
                    _move(stage / name, self.path / name)
                else:
                    self._delete(name)
            if entry != during:
                self._ledger.write(group, entry)

    def refuse_inputs(self, names: Iterable[str]) -> None:
        """Raise `UserError` if one of these files is an input, or lies in an input folder."""
        for name in names:
            path = self.path / name
            folder = path.parent.resolve()
            if folder in self._inputs or folder / path.name in self._inputs:
                raise UserError(f"{path} is, or lies among, the inputs of this command. Choose another output folder.")

    def _set_aside(self, names: Collection[str], root: Path) -> list[Path]:
        """Move files to the first numbered folder below `root` that has none of their names."""
        numbered = (root / str(number) for number in itertools.count(1))
        target = next(folder for folder in numbered if not any((folder / name).exists() for name in names))
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path / name, target / name)
        return [target / name for name in names]

    def _delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):  # it is not empty, or it is a link
                (self.path / folder).rmdir()


def _resolve_inputs(inputs: Iterable[Path]) -> set[Path]:
    """Follow links, also those within an input folder: they may point into the output."""
    resolved = set()
    for path in inputs:
        resolved.add(path.resolve())
        if path.is_dir():
            resolved |= {entry.resolve() for entry in path.iterdir() if entry.is_symlink()}
    return resolved


def loses_nothing(old: Path, new: Path) -> bool:
    """Say whether the file `old` is the same as its successor `new`, or the same cut short."""
    if not old.is_file():
        return False
    with old.open("rb") as part, new.open("rb") as whole:
        while block := part.read(_BLOCK):
            if block != whole.read(len(block)):
                return False
    return True


def _announce_set_aside(paths: list[Path]) -> None:
    if paths:
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        logger.warning("Kept, since someone else changed it or it cannot be made again: %s%s.", paths[0], others)


def _move(source: Path, target: Path) -> None:
    """Put a file in place in one step, also into a subfolder that is a link to another disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with atomic(target) as partial:
            shutil.copyfile(source, partial)
