"""nnU-Net's folders and JSON files."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.bias import BiasCorrection
from nnunet_unc.io.files import listing, read_json
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.readers import Reader

_COPY = "Copy it from the model's folder in nnUNet_results."


@dataclass(frozen=True)
class Dataset:
    """What dataset.json and plans.json say about a model's images and labels."""

    description: dict[str, Any]
    plans: dict[str, Any] | None
    labels: LabelScheme
    channels: tuple[str, ...]
    ending: str
    reader: Reader
    bias: BiasCorrection | None
    """How the training images were corrected, if they were."""

    @classmethod
    def read(cls, folder: Path) -> "Dataset":
        """plans.json may be missing, as it is in raw datasets and in what nnUNetv2_ensemble writes."""
        description = read_json(folder / "dataset.json", _COPY)
        plans = read_json(folder / "plans.json", _COPY) if (folder / "plans.json").exists() else None
        with wrap_read_errors(folder / "dataset.json", "Correct it to follow nnU-Net's dataset format."):
            labels = LabelScheme.from_dataset(description)
            named = description.get("modality") or description["channel_names"]
            channels = tuple(str(named[key]) for key in sorted(named, key=int))
            ending = description["file_ending"]
            recorded = description.get("nnunet_unc", {}).get("bias_correction")
            bias = BiasCorrection(**{**recorded, "channels": tuple(recorded["channels"])}) if recorded else None
        with wrap_read_errors(folder / "plans.json", _COPY):
            name = description.get("overwrite_image_reader_writer") if plans is None else plans["image_reader_writer"]
            reader = Reader.for_ending(ending) if name in (None, "None") else Reader(name)
            if ending not in reader.format.endings:
                raise UserError(f"{folder / 'dataset.json'}: {reader.name} cannot write {ending!r}. Fix file_ending.")
            if plans and plans.get("label_manager", "LabelManager") != "LabelManager":
                raise UserError(
                    f"{folder / 'plans.json'} names the label manager {plans['label_manager']!r}, whose probabilities "
                    "may mean something else. Only nnU-Net's LabelManager is supported."
                )
        return cls(description, plans, labels, channels, ending, reader, bias)

    def require_same_labels(self, other: "Dataset", mine: Path, theirs: Path) -> None:
        if self.labels != other.labels:
            raise UserError(
                f"{theirs} has the labels {other.description['labels']}, but {mine} has {self.description['labels']} "
                "(or their regions_class_order differs). Use folders of one dataset."
            )

    def _named_files(self, folder: Path) -> dict[str, Path]:
        """Image files by name without ending. Of `a.nii` and `a.nii.gz`, nnU-Net would take the dataset's ending."""
        files: dict[str, Path] = {}
        entries = listing(folder)
        for ending in dict.fromkeys([self.ending, *self.reader.format.endings]):
            for path in sorted(entries, key=lambda path: not path.name.endswith(ending)):
                if path.name.lower().endswith(ending) and not path.is_dir():
                    files.setdefault(path.name[: -len(ending)], path)
        return dict(sorted(files.items()))

    def masks(self, folder: Path) -> dict[str, Path]:
        if not (masks := self._named_files(folder)):
            raise UserError(f"{folder} holds no masks named CASE{self.ending}. Check the path.")
        return masks

    def images(self, folder: Path) -> tuple[dict[str, dict[int, Path]], list[Path]]:
        """Each case's files by channel number, and the images whose names have no channel number."""
        cases: dict[str, dict[int, Path]] = {}
        strays = []
        for name, path in self._named_files(folder).items():
            if match := re.fullmatch(r"(.+)_([0-9]{4})", name):
                cases.setdefault(match[1], {})[int(match[2])] = path
            else:
                strays.append(path)
        if not cases:
            raise UserError(
                f"{folder} holds no images named CASE_0000{self.ending}. "
                "Check the path, and end each name with its four-digit channel number."
            )
        return dict(sorted(cases.items())), strays

    def channel_files(self, case: str, found: Mapping[int, Path]) -> list[Path]:
        """A case's files in channel order. One colour picture may hold several channels."""
        colour = self.reader.format.colour and sorted(found) == list(range(len(found)))
        expected = range(min(len(found), len(self.channels)) if colour else len(self.channels))
        folder = next(iter(found.values())).parent
        if missing := [channel for channel in expected if channel not in found]:
            name = f"{case}_{missing[0]:04d}{self.ending}"
            raise UserError(f"{folder / name} (channel {self.channels[missing[0]]}) is missing. Add it.")
        if extra := [path for channel, path in found.items() if channel not in expected]:
            raise UserError(f"{extra[0]} is one channel more than the model's {list(self.channels)}. Remove it.")
        return [found[channel] for channel in expected]


def dataset_folder(variable: str, dataset: str | int) -> Path:
    """The folder of a dataset, given by number or name, under the root that an environment variable names."""
    if not (root := os.environ.get(variable)):
        raise UserError(f"The environment variable {variable} is not set. Set it as for nnU-Net.")
    prefix = f"Dataset{int(dataset):03d}_" if str(dataset).isdecimal() else f"{dataset}/"
    present = [path for path in listing(Path(root)) if path.is_dir()]
    found = [path for path in present if f"{path.name}/".startswith(prefix)]
    if len(found) != 1:
        names = ", ".join(path.name for path in found or present) or "nothing"
        raise UserError(f"{root} ({variable}) has {len(found)} datasets that match {dataset}. Choose from: {names}.")
    return found[0]


def resolve_configuration(plans: Mapping[str, Any], name: str, path: Path) -> dict[str, Any]:
    """A configuration with what it inherits. As in nnU-Net, a key replaces its parent's value whole."""
    configurations = plans.get("configurations", {})
    resolved: dict[str, Any] = {}
    visited = []
    parent: str | None = name
    while parent is not None:
        if parent in visited:
            raise UserError(f"{path}: the configuration {parent!r} inherits from itself. Correct inherits_from.")
        if parent not in configurations:
            raise UserError(f"{path} has no configuration {parent!r}. Choose from: {', '.join(configurations)}.")
        visited.append(parent)
        resolved = {**configurations[parent], **resolved}
        parent = configurations[parent].get("inherits_from")
    return resolved


def model_folders(
    dataset: str | int, configuration: str, trainer: str = "nnUNetTrainer", plans: str = "nnUNetPlans"
) -> list[Path]:
    """The folder in nnUNet_results for -d, -c, -tr and -p, or one for each seed of a deep ensemble."""
    folder = dataset_folder("nnUNet_results", dataset) / f"{trainer}__{plans}__{configuration}"
    present = listing(folder.parent)
    if trained := [path for path in present if seed_of(path.name, folder.name) is not None]:
        planned = read_json(trained[0] / "plans.json", _COPY).get("configurations", {})
        seeds = {seed_of(name, configuration) for name in planned} | {seed_of(p.name, folder.name) for p in trained}
        folders = [folder.with_name(seed_name(folder.name, seed)) for seed in sorted(s for s in seeds if s is not None)]
        if folder.is_dir():
            raise UserError(f"{folder} is a model and the name of a deep ensemble. Name the folders with -m.")
        if missing := [path.name for path in folders if not path.is_dir()]:
            raise UserError(
                f"The deep ensemble in {folder.parent} lacks {', '.join(missing)}. "
                f"Train them, or name the seeds to use: -c {seed_name(configuration, 0)} ..."
            )
        return folders
    if not folder.is_dir():
        names = ", ".join(path.name for path in present if "__" in path.name) or "none"
        raise UserError(f"There is no model {folder}. Set -tr, -p and -c to match TRAINER__PLANS__CONFIG: {names}.")
    return [folder]


def seed_name(ensemble: str, seed: int) -> str:
    """The configuration of one member of a deep ensemble."""
    return f"{ensemble}_seed{seed}"


def seed_of(name: str, ensemble: str) -> int | None:
    match = re.fullmatch(re.escape(ensemble) + "_seed([0-9]+)", name)
    return int(match[1]) if match else None
