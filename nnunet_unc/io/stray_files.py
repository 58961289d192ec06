"""The files in an output folder that nnunet-unc did not write, and whether they may hold a mask.

Both questions are answered by exclusion: a file of an unknown kind is listed, and may hold a mask.
"""

import html
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

from nnunet_unc.io.files import sha256
from nnunet_unc.io.output_folder import RUN_FILE, SET_ASIDE, read_note, read_written
from nnunet_unc.io.slicer import POINTS_ENDING

_CLUTTER = re.compile(
    r"\._.*|\.ds_store|\.localized|\.spotlight-v100|\.fseventsd|\.temporaryitems|\.directory|thumbs\.db|desktop\.ini"
    r"|\.nnunet-unc|\.nnunet-unc\.json|\.[0-9a-f]{32}\.partial",
    re.IGNORECASE,
)
"""What operating systems leave in a folder, and our own hidden state."""
_HISTORY_FOLDERS = (SET_ASIDE, ".git")
_HEAD_BYTES = 2**16
_TEXT_ENDINGS = (".txt", ".md", ".log", ".rtf", ".csv", ".tsv", ".html", ".ctbl", ".fcsv", POINTS_ENDING)
_DOCUMENTS = {".pdf": b"%PDF", ".docx": b"PK", ".xlsx": b"PK", ".odt": b"PK", ".ods": b"PK"}
_SCREENSHOTS = {".png": b"\x89PNG", ".jpg": b"\xff\xd8", ".jpeg": b"\xff\xd8"}
"""These two give the first bytes of a file by its ending."""
_IMAGE_HEADER = re.compile(rb"\ANRRD|^ElementDataFile *=", re.MULTILINE)
_OUR_DICOM = re.compile(rb"\A.{128}DICM.*?\x08\x00\x70\x00.{4}nnunet-unc", re.DOTALL)
"""A DICOM file whose Manufacturer (0008,0070) we are. A program that saves an edit puts its own name there."""
_SCENE_SEGMENTATION = re.compile(r'<SegmentationStorage\b[^>]*?\sfileName="([^"]+)"')


def stray_files(folder: Path, expected: Collection[Path]) -> Iterator[Path]:
    """Yield the files at any depth that are not `expected`, not clutter, and not exactly as a command wrote them.

    A folder of earlier versions, such as `set_aside/`, is yielded as a whole. Links to folders are followed once.
    """
    visited: set[Path] = set()

    def walk(parent: Path, written: Mapping[Path, set[str]]) -> Iterator[Path]:
        if parent.resolve() in visited:
            return
        visited.add(parent.resolve())
        if own := read_written(parent):  # a subfolder may be the output of another command
            written = {parent / name: checksums for name, checksums in own.items()}
        for name in sorted(entry.name for entry in parent.iterdir()):
            path = parent / name
            if path in expected or _CLUTTER.fullmatch(name):
                continue
            if path.is_dir() and name not in _HISTORY_FOLDERS:
                yield from walk(path, written)
            elif not (path in written and path.is_file() and sha256(path) in written[path]):
                yield path

    return walk(folder, {})


def may_hold_mask(path: Path, folder: Path, *, is_2d: bool) -> bool:
    """Say False only for one of the `stray_files` whose name and first bytes both show that it holds no edit.

    Args:
        folder: the folder whose files are accounted for. A scene must not keep its segmentations elsewhere.
        is_2d: whether the masks are pictures, so that a screenshot cannot be told from one.
    """
    if not path.is_file():
        return not path.is_dir()
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    ending = path.suffix.lower()
    signatures = _DOCUMENTS if is_2d else _DOCUMENTS | _SCREENSHOTS
    if ending in signatures:
        return not head.startswith(signatures[ending])
    if ending == ".dcm":
        return not _OUR_DICOM.match(head)
    is_text = b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff"))  # Windows may save UTF-16
    if not is_text or _IMAGE_HEADER.search(head):
        return True
    if ending == ".mrml":
        return b"<MRML" not in head or _has_segmentation_outside(path, folder)
    if path.name == RUN_FILE:
        return not read_note(path.parent)
    return bool(ending) and not path.name.lower().endswith(_TEXT_ENDINGS)


def _has_segmentation_outside(scene: Path, folder: Path) -> bool:
    """Say whether a scene of Slicer refers to a segmentation that does not lie below `folder`."""
    names = _SCENE_SEGMENTATION.findall(scene.read_text(encoding="utf-8", errors="replace"))
    paths = [(scene.parent / unquote(html.unescape(name))).resolve() for name in names]
    return not all(path.is_relative_to(folder.resolve()) and path.exists() for path in paths)
