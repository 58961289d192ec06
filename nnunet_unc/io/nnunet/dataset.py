"""A dataset as its dataset.json and plans.json describe it, and the images and masks that belong to it."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io import slicer
from nnunet_unc.io.files import listing, read_json
from nnunet_unc.io.images.bias import BiasCorrection
from nnunet_unc.io.images.grid import Grid, Reorientation
from nnunet_unc.io.images.pictures import TiffStack
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.nnunet.folders import COPY_FROM_MODEL
from nnunet_unc.io.nnunet.readers import Reader

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """What dataset.json and plans.json say about a model's images and labels.

    Attributes:
        description: The content of dataset.json.
        plans: The content of plans.json, or None if the folder has none.
        labels: The foreground labels or regions.
        channels: The name of each input channel, such as "FLAIR".
        ending: The ending of images and masks, such as ".nii.gz".
        reader: The reader that the model was trained with. If neither file names it, this is the likeliest one.
        bias: How the training images were corrected for their bias field, or None if they were not.
    """

    description: dict[str, Any]
    plans: dict[str, Any] | None
    labels: LabelScheme
    channels: tuple[str, ...]
    ending: str
    reader: Reader
    bias: BiasCorrection | None

    @classmethod
    def read(cls, folder: Path) -> "Dataset":
        """Read the dataset.json and plans.json of a folder.

        plans.json may be missing, as it is in raw datasets and in what nnUNetv2_ensemble writes.
        """
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Check the path.")
        if not (folder / "dataset.json").exists():
            raise UserError(
                f"{folder} has no dataset.json, which names the labels, the channels and the file ending. "
                "Copy dataset.json and plans.json into it from the model's folder in nnUNet_results."
            )
        description = read_json(folder / "dataset.json", COPY_FROM_MODEL)
        plans = read_json(folder / "plans.json", COPY_FROM_MODEL) if (folder / "plans.json").exists() else None
        with wrap_read_errors(folder / "dataset.json", "Correct it to follow nnU-Net's dataset format."):
            labels = LabelScheme.from_dataset(description)
            channel_names = description.get("modality") or description["channel_names"]
            channels = tuple(str(channel_names[number]) for number in sorted(channel_names, key=int))
            ending = description["file_ending"]
            recorded = description.get("nnunet_unc", {}).get("bias_correction")
            bias = BiasCorrection(**{**recorded, "channels": tuple(recorded["channels"])}) if recorded else None
        with wrap_read_errors(folder / "plans.json", COPY_FROM_MODEL):
            name = _named_reader(description, plans)
            reader = Reader(name) if name else _likeliest_reader(folder, ending)
            if not ending.lower().endswith(reader.format.endings):
                raise UserError(
                    f"{folder / 'dataset.json'} has the file_ending {ending!r}, but with the reader {reader.name} "
                    f"nnunet-unc takes {', '.join(reader.format.endings)}. Convert the images to one of these, and "
                    "set file_ending to match."
                )
            if plans and plans.get("label_manager", "LabelManager") != "LabelManager":
                raise UserError(
                    f"{folder / 'plans.json'} names the label manager {plans['label_manager']!r}, whose probabilities "
                    "may mean something else. Only nnU-Net's LabelManager is supported."
                )
        return cls(description, plans, labels, channels, ending, reader, bias)

    @property
    def name(self) -> str | None:
        """The name that the plans, or else dataset.json, give the dataset."""
        name = (self.plans or {}).get("dataset_name") or self.description.get("name")
        return str(name) if name else None

    def require_same_labels(self, other: "Dataset", folder: Path, other_folder: Path) -> None:
        """Refuse a dataset with other labels. The two folders are where this one and `other` were read from."""
        if self.labels != other.labels:
            raise UserError(
                f"{other_folder} has the labels {other.description['labels']}, but {folder} has "
                f"{self.description['labels']} (or their regions_class_order differs). Use folders of one dataset."
            )

    def probability_layouts(self, grid: Grid) -> list[Reorientation]:
        """List the axis orders in which stock nnU-Net may have stored the .npz file of a mask.

        An .npz file is in the order of the model's reader, and the mask beside it in that of the input image.

        Args:
            grid: The grid of the mask.

        Returns:
            Distinct reorientations from the mask's order to that of the .npz file. There is one if the reader is
            known. Otherwise they are those of all stock readers for this ending, the likeliest first.
        """
        readers = [self.reader]
        if _named_reader(self.description, self.plans) is None:
            readers += Reader.all_for_ending(self.ending)
        return list(dict.fromkeys(reader.frame(grid) for reader in readers))

    def masks(self, folder: Path) -> dict[str, Path]:
        """Find the masks in a folder, and return their paths by case, in the order of the cases' names."""
        masks = self._files_by_name(folder, self.reader.format.mask_endings)
        if not masks:
            raise UserError(f"{folder} holds no masks named CASE{self.ending}. Check the path.")
        return masks

    def read_mask(self, path: Path, like: Grid) -> np.ndarray:
        """Read a label map that a user supplied, such as a reference.

        Args:
            path: A file that `masks` found.
            like: The grid of the case.

        Returns:
            The label values of dataset.json, as `labels.dtype` of shape `like.shape`. Any other value is refused.
        """
        if path.name.lower().endswith(slicer.ENDINGS):
            return slicer.Segmentation.read(path, like).label_map(self.labels)
        return self.labels.validated(self.reader.format.read(path, like), path)

    def read_binary_mask(self, path: Path, like: Grid) -> np.ndarray:
        """Read a region of interest, such as a brain mask. NaN and infinity are refused.

        Args:
            path: A file that `masks` found.
            like: The grid of the case.

        Returns:
            Booleans of shape `like.shape` that are true where the file is not 0.
        """
        if path.name.lower().endswith(slicer.ENDINGS):
            return slicer.Segmentation.read(path, like).foreground()
        return self.reader.format.read(path, like) != 0

    def images(self, folder: Path) -> tuple[dict[str, dict[int, Path]], list[Path]]:
        """Find the images in a folder.

        Returns:
            For each case its files by channel number, and then the images whose names have no channel number.
        """
        cases: dict[str, dict[int, Path]] = {}
        unnumbered = []
        for name, path in self._files_by_name(folder, self.reader.format.endings).items():
            if match := re.fullmatch(r"(.+)_([0-9]{4})", name):
                cases.setdefault(match[1], {})[int(match[2])] = path
            else:
                unnumbered.append(path)
        if not cases:
            raise UserError(
                f"{folder} holds no images named CASE_0000{self.ending}. "
                "Check the path, and end each name with its four-digit channel number."
            )
        return dict(sorted(cases.items())), unnumbered

    def channel_files(self, case: str, files: Mapping[int, Path]) -> list[Path]:
        """Put the files of a case in channel order, and refuse them unless they are the model's channels.

        Args:
            case: The name of the case.
            files: Its files by channel number, as `images` gives them.
        """
        count = len(self.channels)
        if self.reader.format.colour and sorted(files) == list(range(len(files))):
            count = min(count, len(files))  # one colour picture may hold several channels
        missing = [channel for channel in range(count) if channel not in files]
        extra = [path for channel, path in sorted(files.items()) if channel >= count]
        if missing:
            path = next(iter(files.values())).with_name(f"{case}_{missing[0]:04d}{self.ending}")
            remedy = f"{self._numbering_hint(extra[0])} Otherwise add it." if extra else "Add it."
            raise UserError(f"{path} (channel {self.channels[missing[0]]}) is missing. {remedy}")
        if extra:
            raise UserError(
                f"{extra[0]} is one channel more than the model's {list(self.channels)}. "
                f"{self._numbering_hint(extra[0])} Otherwise check that this is the right model, and give a folder "
                "with copies or links of its channels alone."
            )
        return [files[channel] for channel in range(count)]

    def _numbering_hint(self, path: Path) -> str:
        """Explain what went wrong if the four digits that end the name of `path` number cases and not channels."""
        renamed = re.sub(r"(_[0-9]{4})(?!.*_[0-9]{4})", r"\1_0000", path.name)
        return f"The last four digits of a name are its channel: if {path.name} is a case, name it {renamed}."

    def _files_by_name(self, folder: Path, endings: tuple[str, ...]) -> dict[str, Path]:
        """Find the files with one of `endings`, and return them by their names without it.

        Of `a.nii` and `a.nii.gz`, the one with the dataset's ending is taken, as in nnU-Net.
        """
        preference = [self.ending, *endings]
        candidates = []
        for path in listing(folder):
            matching = [ending for ending in preference if path.name.lower().endswith(ending.lower())]
            if not matching or path.is_dir():
                continue
            ending = max(matching, key=len)
            name = path.name[: -len(ending)]
            if ending == slicer.SEGMENTATION_ENDING:  # Slicer may keep the ending of the file that it opened
                name = re.sub(r"\.nii(\.gz)?$", "", name)
            differs_in_case = not path.name.endswith(ending)
            candidates.append((preference.index(ending), differs_in_case, name, path))
        files: dict[str, Path] = {}
        for _, _, name, path in sorted(candidates):
            chosen = files.setdefault(name, path)
            if chosen != path and any(file.name.endswith(slicer.SEGMENTATION_ENDING) for file in (chosen, path)):
                logger.warning("%s is used, and not %s. Keep the one that counts in a folder of its own.", chosen, path)
        return dict(sorted(files.items()))


def _named_reader(description: Mapping[str, Any], plans: Mapping[str, Any] | None) -> str | None:
    """Return the name of the reader that the plans give or, without plans, that dataset.json asks for."""
    name = description.get("overwrite_image_reader_writer") if plans is None else plans["image_reader_writer"]
    return None if name == "None" else name


def _likeliest_reader(folder: Path, ending: str) -> Reader:
    """Choose the reader as nnU-Net's planner does: the first for this ending that can read the folder's masks."""
    readers = Reader.all_for_ending(ending)
    if not readers:
        raise UserError(f"nnU-Net has no reader for {ending} files. Check file_ending in {folder / 'dataset.json'}.")
    if ending.lower().endswith(TiffStack.endings):
        for mask in sorted([*folder.glob(f"*{ending}"), *folder.glob(f"labelsTr/*{ending}")]):
            try:
                return Reader("Tiff3DIO" if len(TiffStack.array_shape(mask)) == 3 else "NaturalImage2DIO")
            except UserError:
                continue  # a damaged mask fails only its own case, when that is read
    return readers[0]
