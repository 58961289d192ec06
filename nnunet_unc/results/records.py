"""The typed content of a result folder's run.json, and of each case's members/CASE.json."""

import math
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from nnunet_unc.calibration.case_signals import CaseSignals
from nnunet_unc.calibration.file import Calibration, MemberCount, ensemble_id
from nnunet_unc.errors import DamagedFileError, UserError, later_format
from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.io.files import digest, distinct_names, read_json
from nnunet_unc.io.images.grid import Box
from nnunet_unc.io.ledger import FileName
from nnunet_unc.io.output_folder import RUN_FILE, read_note
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.settings import Average


class Provenance(StrEnum):
    """Whether the members that predicted a case had seen it. Cases are recognised by their names.

    Attributes:
        HELD_OUT: no member was trained on the case.
        UNKNOWN: for some member that could not be checked.
        OUT_OF_FOLD: the case is a training case, predicted only by the folds that did not see it. That is fair, but
            those members are not the ensemble that predicts new cases.
        TRAINED_ON: some member was trained on the case, so its scores are too good.
    """

    HELD_OUT = "held_out"
    UNKNOWN = "unknown"
    OUT_OF_FOLD = "out_of_fold"
    TRAINED_ON = "trained_on"

    @classmethod
    def merge(cls, provenances: Iterable["Provenance"]) -> "Provenance":
        """Return the provenance of several members, or of several cases, together: the one that allows the least.

        >>> Provenance.merge([Provenance.HELD_OUT, Provenance.TRAINED_ON, Provenance.UNKNOWN]).value
        'trained_on'
        """
        return max(provenances, key=list(cls).index)

    @classmethod
    def from_training(cls, was_trained_on: bool | None) -> "Provenance":
        """Translate whether any member was trained on a case, with None for unknown."""
        if was_trained_on is None:
            return cls.UNKNOWN
        return cls.TRAINED_ON if was_trained_on else cls.HELD_OUT


Mark = Literal["checked", "unusable", ""]


class CaseReview(BaseModel):
    """The outcome of all reviews of one case.

    Attributes:
        mark: whether a reader marked the case as checked or as unusable. It is empty if she only decided on findings.
        missed: the number of points at which a reader saw a lesion that the mask lacks.
        conflicts: the findings on which readers disagreed, in words. They stay as the model had them.
        notes: the readers' notes on the case, on its findings and on those points.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    mark: Mark = ""
    missed: int = 0
    conflicts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def review_columns(review: CaseReview | None) -> dict[str, str | int]:
    """Return the columns of cases.csv that describe a case's review. `review` is None if nobody reviewed the case."""
    shown = review or CaseReview()
    return {
        "reviewed": "false" if review is None else "true",
        "review_mark": shown.mark,
        "review_missed": shown.missed,
        "review_conflicts": "; ".join(shown.conflicts),
        "review_notes": "; ".join(shown.notes),
    }


FORMAT = 5
PRIVATE_FIELDS = ("images", "images_relative")
"""The fields of `RunRecord` that are not in run.json."""
REPAIR = "Run the command that made this folder again, which repairs it."
INTERVAL_COLUMNS = (
    *("volume_low_ml", "volume_high_ml", "volume_low_voxels", "volume_high_voxels"),
    *("lesions_low", "lesions_high"),
)
"""The columns of cases.csv that hold only for the mask that a calibration was fitted to make."""
DICE_COLUMNS = ("expected_dice", "dice_low")
"""The columns of cases.csv that a calibration's model of Dice gives."""
TableName = Literal["lesions", "candidates", "cases"]
StoredTable = dict[str, list[int | float | None]]
"""A table as its columns by name, with None for an undefined value."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def _parse(cls, content: Any, path: Path) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"]))
            raise DamagedFileError(f"{path} is damaged ({field}: {problem['msg']}). {REPAIR}") from None


class RunSettings(_Record):
    """The choices that a result was made with. Those of `predict`'s ensemble, such as `step_size`, are extra fields."""

    model_config = ConfigDict(extra="allow")

    average: Average
    maps: list[str]
    labels: list[str]
    threshold: float | None
    connectivity: int
    min_lesion_voxels: int
    max_false_share: float | None = None
    masked: bool = False
    """Whether only the lesions within each case's ROI were kept."""
    calibration: Calibration | None = None
    out_of_fold: bool = False
    save_probabilities: bool = False
    reviewed: bool = False
    """Whether a reader's decisions were applied to the masks."""
    from_masks: bool = False
    """Whether the members are plain masks, so that there are no probabilities."""

    @field_validator("calibration", mode="before")
    @classmethod
    def _read_any_format(cls, content: Any) -> Any:
        return Calibration.parse(content, Path(RUN_FILE)) if isinstance(content, dict) else content

    @property
    def lesion_options(self) -> LesionOptions:
        """How the lesions were cut from the probabilities."""
        return LesionOptions(self.threshold, self.connectivity, self.min_lesion_voxels, self.max_false_share)


class MemberRecord(_Record):
    """One member of the ensemble. A stock folder has only a name; a checkpoint has the other fields too."""

    model_config = ConfigDict(extra="allow")

    name: str
    fold: str | None = None
    epoch: int | None = None
    sample: int | None = None
    view: str | None = None
    """How the member sees each tile, in words such as "mirror 0,2". None is the mean over all mirrors."""
    sha256: str | None = None
    trainer: str | None = None
    training: dict[str, Any] | None = None
    """The id and the settings of the training, if one of our trainers did it."""

    @property
    def fold_id(self) -> str:
        """A name that the snapshots, dropout samples and views of one trained fold share."""
        return self.name if self.fold is None else self.name.rpartition("/")[0]


class RunRecord(_Record):
    """What one command made of one ensemble: the content of run.json."""

    format: int = FORMAT
    id: str
    """A name for the command, the settings, the ensemble and the revision together. Each case's record repeats it."""
    command: str
    settings: RunSettings
    ensemble: str
    """A hash of all that defines the members, wherever their files lie."""
    code: str | None = None
    """The `code_version` that last wrote to the result. Format 1 has none."""
    revision: int = 0
    """The revision of the command that made the result. See `runtime.code_version.REVISIONS`."""
    versions: dict[str, str] = {}
    members: list[MemberRecord]
    validated_checkpoints: list[str] = []
    """The checksums of the checkpoints, if the members are a model's validation folders."""
    cases: list[str]
    superseded: dict[str, str] = {}
    """The cases that --overwrite has yet to replace, each with a hash of the other inputs that its files are from."""
    images: str | None = Field(default=None, exclude=True)
    """The folder of the images. It is a path of the user's machine, so it is kept in the folder's hidden marker."""
    images_relative: str | None = Field(default=None, exclude=True)
    """The same folder as seen from the result folder, for when both have moved."""
    source: str | None = None
    """The name of the result that `apply` started from."""
    caveats: list[str] = []
    device: str | None = None
    precision: str | None = None
    network: str | None = None
    """The different values of `CaseRecord.network` among its cases."""
    timings: dict[str, dict[str, float]] = {}

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        """Read the run.json of a result folder, in this format or an earlier one."""
        path = folder / RUN_FILE
        content = read_json(path, REPAIR)
        if not isinstance(content, dict) or "format" not in content or "nnunet-unc" not in content.get("versions", ()):
            raise UserError(f"{path} was not written by nnunet-unc. Choose another folder.")
        if content["format"] not in range(1, FORMAT + 1):
            raise later_format(path, content["format"], FORMAT)
        content.pop("shortcut", None)  # formats 1 and 2 kept a check of their --fast here, which nothing reads
        if content["format"] < 4:
            content["revision"] = 1 if content["format"] == 3 else 0
        note = read_note(folder)
        run = cls._parse(content | {key: note[key] for key in PRIVATE_FIELDS if key in note}, path)
        return run._without_paths() if run.format < 4 else run

    def _without_paths(self) -> "RunRecord":
        """Up to format 3, stock folders and the source of `apply` were named by their whole paths."""
        members = self.members
        if not self.knows_checkpoints:
            names = distinct_names([PureWindowsPath(member.name) for member in members])  # it splits at / and at \
            members = [member.model_copy(update={"name": name}) for member, name in zip(members, names, strict=True)]
        return self.model_copy(update={"members": members, "source": self.source and PureWindowsPath(self.source).name})

    def has_superseded(self, case: str, inputs: "CaseInputs") -> bool:
        """Say whether a case that was made from `inputs` no longer counts as finished."""
        return case in self.superseded and self.superseded[case] == digest(inputs.model_dump())

    @property
    def knows_checkpoints(self) -> bool:
        """Whether the members are checkpoints that `predict` ran, and not folders of stock nnU-Net."""
        return all(member.sha256 for member in self.members)

    @property
    def checkpoints(self) -> list[str]:
        """The checksums of the members' checkpoints. There are none for output folders of nnUNetv2_predict."""
        return [member.sha256 for member in self.members if member.sha256] or self.validated_checkpoints

    @property
    def ensemble_id(self) -> str:
        """A hash of the members and of the settings that shape their probabilities, as a calibration records it."""
        return ensemble_id(self.ensemble, dict(self.settings))

    def count_members(self, numbers: Sequence[int]) -> MemberCount:
        """Count the members at these places in `members`, and the checkpoints or dropout samples that they are of."""
        members = [self.members[number] for number in numbers]
        viewed = {(member.fold_id, member.sha256, member.sample) for member in members if member.view}
        return MemberCount(len(members), len(viewed) + sum(not member.view for member in members))


class CaseInputs(_Record):
    """What a case was computed from. A rerun compares these to find the cases whose inputs have changed."""

    files: list[str]
    """The checksums of the images, or of the members' probabilities."""
    members: list[int]
    """The members that predicted the case, by their place in `RunRecord.members`."""
    context: str | None = None
    """A hash of all else that bears on the result, such as a header in another file or a reader's decisions."""


class MaskRecord(_Record):
    """The mask as it was written, by which an edit is told from a mere saving again."""

    voxels: str
    """A hash of its voxels."""
    shape: tuple[int, int, int]
    affine: list[list[float]]
    voxel_ml: float | None
    """None for an image without units."""


class BoxRecord(_Record):
    """The box outside of which a stored map has one value, so that only the box needs to be read."""

    starts: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]
    stops: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]
    outside: float

    @classmethod
    def of(cls, boxed: BoxedMap) -> "BoxRecord":
        """Describe the box of a map."""
        starts = [part.start for part in boxed.box]
        stops = [part.stop for part in boxed.box]
        return cls.model_validate({"starts": starts, "stops": stops, "outside": boxed.outside})

    @property
    def box(self) -> Box:
        """The box (z, y, x) as slices."""
        return tuple(map(slice, self.starts, self.stops))


class CaseRecord(_Record):
    """One finished case: the content of members/CASE.json."""

    run: str = ""
    """The id of the run that it belongs to. It is set when the case is written."""
    code: str | None = None
    revision: int = 0
    """That of the run that it belongs to."""
    inputs: CaseInputs
    images: list[str] = []
    """The checksum of each image that was predicted. It is empty if those are unknown, as for stock folders."""
    provenance: Provenance
    fold: str | None = None
    """The fold that predicted it, if it comes from validation folders. Formats 1 to 4 do not say."""
    mask: MaskRecord | None = None
    edited: bool = False
    """Whether the mask was edited by hand in the result that `apply` took it from."""
    review: CaseReview | None = None
    """What readers have said about the case, or None if nobody has reviewed it."""
    device: str | None = None
    precision: str | None = None
    network: str | None = None
    """Which form of the network ran: "optimized", or "plain" with the reason. Formats 1 and 2 do not say."""
    tables: dict[str, dict[TableName, StoredTable]] = {}
    """For each label, the case's rows of lesions.csv, candidates.csv and cases.csv."""
    signals: dict[str, CaseSignals] = {}
    """For each label that has a probability map, what `triage` judges its mask by."""
    group_dice: dict[str, list[float]] = {}
    """For each label, how well the folds agree with each other, as `failed_members.group_dice` gives it."""
    scan: ScanRecord | None = None
    """What `predict` saw of the image. Stock folders and format 1 have none."""
    seconds: dict[str, float] = {}
    files: list[FileName] = []
    checksums: dict[FileName, str] = {}
    """Those of `files`. Format 1 has none."""
    boxes: dict[FileName, BoxRecord] = {}
    """For each map among `files` that is constant outside of a box, that box. Formats 1 and 2 have none."""

    @classmethod
    def read(cls, path: Path, run: RunRecord) -> "CaseRecord":
        """Read a case's record, in this format or an earlier one. `run` is the run of its folder."""
        content = read_json(path, REPAIR)
        if isinstance(content, dict) and "code" not in content and isinstance(content.get("inputs"), dict):
            content = _from_format_1(content, run)
        record = cls._parse(content, path)
        return record if "revision" in content else record._from_format_3(run)

    def _from_format_3(self, run: RunRecord) -> "CaseRecord":
        """Up to format 3, a case had no revision, and the checksums of its images stood only among its inputs."""
        revision = run.revision if self.run == run.id else 0
        return self.model_copy(
            update={"revision": revision, "images": self.inputs.files if run.knows_checkpoints else []}
        )

    def case_row(self, label: str) -> dict[str, float]:
        """Return the case's row of cases.csv for one label, with its volume in voxels too."""
        voxels = sum(size or 0 for size in self.tables[label]["lesions"]["voxels"])
        return self.scores(label) | {"volume_voxels": voxels}

    def votes(self, label: str) -> list[float]:
        """Return the number of members that find each lesion of one label, where that is stored."""
        lesions = self.tables[label]["lesions"] if label in self.tables else {}
        return [count for count in lesions.get("votes", []) if count is not None]

    def scores(self, label: str) -> dict[str, float]:
        """Return the case's row of cases.csv for one label, by column."""
        columns = self.tables[label]["cases"]
        return {name: math.nan if value is None else float(value) for name, (value,) in columns.items()}

    def table(self, label: str, name: TableName) -> pd.DataFrame:
        """Return the case's rows of a table for one label, indexed from 1."""
        columns = self.tables[label][name]
        rows = np.array(list(columns.values()), float).T
        return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1), list(columns))


def _from_format_1(content: dict[str, Any], run: RunRecord) -> dict[str, Any]:
    """Format 1 said only `trained_on`, which was false also where that was unknown, and `combine` left it out."""
    if content.pop("trained_on", False):
        provenance = Provenance.TRAINED_ON
    elif run.settings.out_of_fold:
        provenance = Provenance.OUT_OF_FOLD
    elif all(member.training for member in run.members):
        provenance = Provenance.HELD_OUT
    else:
        provenance = Provenance.UNKNOWN
    inputs = content["inputs"]
    checksums = [entry for entry in inputs.get("files", []) if isinstance(entry, str)]  # a TIFF's spacing stood here
    return content | {"provenance": provenance, "inputs": {"files": checksums, "members": inputs.get("members")}}
