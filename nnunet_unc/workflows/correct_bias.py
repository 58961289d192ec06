"""Correct the bias field of a raw dataset or a folder of images with N4, into a new folder."""

import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath, listing, sha256, to_json
from nnunet_unc.io.images.base import ImageFormat
from nnunet_unc.io.images.bias import BiasCorrection
from nnunet_unc.io.images.medical import NOTED_ENDINGS, Itk
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.output_folder import OutputFolder, checksums_of, loses_nothing
from nnunet_unc.runtime.code_version import code_version
from nnunet_unc.runtime.parallel import Progress, no_progress, run_all
from nnunet_unc.runtime.runner import CaseRunner
from nnunet_unc.settings import KEY

logger = logging.getLogger(__name__)
_COMMAND = "correct-bias"


def correct_bias(
    source: StrPath,
    output: StrPath,
    *,
    channels: Sequence[int] | None = None,
    resolution_mm: float = 4.0,
    levels: int = 4,
    iterations: int = 50,
    workers: int | None = None,
    progress: Progress = no_progress,
) -> None:
    """Write corrected float32 images under their own names. A rerun finishes what is missing.

    A dataset's images* folders are corrected and its other files copied; a copy that was edited since is kept. Its new
    dataset.json records the correction, so that `predict` repeats it on raw inputs for any model trained on it. In a
    plain folder, an image whose name has no channel number counts as channel 0.

    Args:
        source: a dataset in nnUNet_raw, or a folder of images.
        output: the new folder.
        channels: the channel numbers to correct; by default all but those named CT.
        resolution_mm: the voxel size at which the field is fitted, in millimetres.
        levels: the number of fitting levels.
        iterations: the most iterations at each level.
        workers: the number of images that are corrected at once; by default one for each core, up to 8.
        progress: is called with the number of files that are done, and the total.
    """
    source = Path(source)
    output = Path(output)
    dataset = Dataset.read(source) if (source / "dataset.json").is_file() else None
    if dataset and (dataset.bias or "dataset" in dataset.description):
        cause = "has been corrected already" if dataset.bias else "lists its files by path, which is not supported"
        raise UserError(f"{source / 'dataset.json'} {cause}. Use the original dataset, with an imagesTr folder.")
    if output.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{output} lies within {source}. Choose a folder beside it.")
    folders = [path for path in listing(source) if path.is_dir()] if dataset else []
    within = [path for folder in folders for path in sorted(folder.rglob("*")) if path.is_dir()]
    visible = [path for path in within if not any(part.startswith(".") for part in path.relative_to(source).parts)]
    files = [path for folder in [source, *folders, *visible] for path in listing(folder) if path.is_file()]
    images = {
        path: int(match[1]) if (match := re.search(r"_([0-9]{4})\.[a-z.]+$", path.name.lower())) else 0
        for path in files
        if path.name.lower().endswith(NOTED_ENDINGS) and (not dataset or path.parent.name.startswith("images"))
    }
    if not images:
        raise UserError(f"{source} holds no images that N4 can correct ({', '.join(NOTED_ENDINGS)}). Check the path.")
    correction = BiasCorrection(_channels(channels, dataset, set(images.values())), resolution_mm, levels, iterations)
    description = source / "dataset.json"
    jobs = {path.relative_to(source).as_posix(): path for path in (files if dataset else images) if path != description}
    runner = CaseRunner(workers, progress=progress)
    image_format = dataset.reader.format if dataset else Itk()
    checksums = dict(zip(jobs, run_all(sha256, list(jobs.values()), runner.count), strict=True))
    made_from = {"settings": f"{correction.note} channels {list(correction.channels)}", "inputs": checksums}
    folder = OutputFolder(output, _COMMAND, [source, *folders], task=made_from)

    def write(name: str) -> None:
        group = f"{name} by {code_version()}"
        if folder.written(group) and folder.is_unchanged(group, [name]):
            return
        if jobs[name] not in images and (output / name).is_file() and not loses_nothing(output / name, jobs[name]):
            logger.warning("%s was changed after it was copied, and is kept.", output / name)
            return
        with folder.staging() as stage:
            written = stage / jobs[name].name.lower()  # ITK knows only endings in lower case
            if images.get(jobs[name]) in correction.channels:
                _correct(jobs[name], written, correction, image_format)
            else:
                shutil.copyfile(jobs[name], written)
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            written.replace(stage / name)
            folder.commit(group, stage, checksums_of(stage))

    with folder:
        _record_inputs(folder, made_from)
        runner.run(write, list(jobs), local=runner.count)
        runner.raise_failures()
        if dataset:  # last, so that nnU-Net cannot start on half a dataset
            renamed = {"name": output.name} if "name" in dataset.description else {}
            content = {**dataset.description, **renamed, KEY: {"bias_correction": asdict(correction)}}
            folder.publish({"dataset.json": to_json(content)}, "dataset")


def _channels(chosen: Sequence[int] | None, dataset: Dataset | None, present: set[int]) -> tuple[int, ...]:
    if chosen is None:
        tomographic = {n for n, name in enumerate(dataset.channels) if name.casefold() == "ct"} if dataset else set()
        chosen = sorted(present - tomographic)
    if not chosen or not set(chosen) <= present:
        raise UserError(f"Choose --channels from {sorted(present)}. CT has no bias field and is left out by default.")
    logger.info("Correcting channel(s) %s.", ", ".join(map(str, chosen)))
    return tuple(sorted(set(chosen)))


def _record_inputs(folder: OutputFolder, made_from: dict[str, Any]) -> None:
    """Refuse a folder that holds the work of other settings or inputs, and note these for the next run."""
    earlier = folder.note
    stale = [
        name
        for name, checksum in earlier.get("inputs", {}).items()
        if (folder.path / name).exists() and made_from["inputs"].get(name) != checksum
    ]
    if stale or earlier.get("settings", made_from["settings"]) != made_from["settings"]:
        cause = f"another {stale[0]}" if stale else f"other settings ({earlier['settings']})"
        raise UserError(f"{folder.path} was made with {cause}. Choose a new output folder.")
    folder.write_note(made_from)


def _correct(path: Path, target: Path, correction: BiasCorrection, image_format: ImageFormat) -> None:
    grid = image_format.grid(path)
    if correction.is_due(grid.note, path):
        corrected = correction.apply(image_format.read(path, grid), grid.spacing, path)
        image_format.write(target, corrected, grid, correction.note)
    else:
        shutil.copyfile(path, target)
