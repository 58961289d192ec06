"""N4 over a raw dataset or a folder, into a new folder."""

import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.io.bias import BiasCorrection
from nnunet_unc.io.files import StrPath, check_owner, claim_folder, listing, sha256, write_json
from nnunet_unc.io.formats import NOTED_ENDINGS, ImageFormat, Itk
from nnunet_unc.io.nnunet import Dataset
from nnunet_unc.parallel import Progress, default_workers, no_progress, run_cases
from nnunet_unc.settings import KEY

logger = logging.getLogger(__name__)
_COMMAND = "correct-bias"
_SCRATCH = ".partial"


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

    A dataset's images* folders are corrected and its other files copied. Its new dataset.json records the correction,
    so that `predict` repeats it on raw inputs for any model trained on it. In a plain folder, an image whose name has
    no channel number counts as channel 0.
    """
    source, output = Path(source), Path(output)
    dataset = Dataset.read(source) if (source / "dataset.json").is_file() else None
    if dataset and (dataset.bias or "dataset" in dataset.description):
        cause = "has been corrected already" if dataset.bias else "lists its files by path, which is not supported"
        raise UserError(f"{source / 'dataset.json'} {cause}. Use the original dataset, with an imagesTr folder.")
    if output.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{output} lies within {source}. Choose a folder beside it.")
    folders = [path for path in listing(source) if path.is_dir()] if dataset else []
    files = [path for folder in [source, *folders] for path in listing(folder) if path.is_file()]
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
    _claim(output, correction, {name: sha256(path) for name, path in jobs.items()})

    def write(name: str) -> None:
        with tempfile.TemporaryDirectory(dir=output / _SCRATCH) as scratch:
            partial = Path(scratch, jobs[name].name.lower())
            if images.get(jobs[name]) in correction.channels:
                _correct(jobs[name], partial, correction, dataset.reader.format if dataset else Itk())
            else:
                shutil.copyfile(jobs[name], partial)
            (output / name).parent.mkdir(exist_ok=True)
            partial.replace(output / name)

    failures: dict[str, str] = {}
    (output / _SCRATCH).mkdir(exist_ok=True)
    run_cases(
        write, [name for name in jobs if not (output / name).exists()], failures, default_workers(workers), progress
    )
    shutil.rmtree(output / _SCRATCH)
    if failures:
        raise CasesFailedError(failures)
    if dataset:  # last, so that nnU-Net cannot start on half a dataset
        renamed = {"name": output.name} if "name" in dataset.description else {}
        write_json(
            output / "dataset.json", {**dataset.description, **renamed, KEY: {"bias_correction": asdict(correction)}}
        )


def _channels(chosen: Sequence[int] | None, dataset: Dataset | None, present: set[int]) -> tuple[int, ...]:
    if chosen is None:
        tomographic = {n for n, name in enumerate(dataset.channels) if name.casefold() == "ct"} if dataset else set()
        chosen = sorted(present - tomographic)
    if not chosen or not set(chosen) <= present:
        raise UserError(f"Choose --channels from {sorted(present)}. CT has no bias field and is left out by default.")
    logger.info("Correcting channel(s) %s.", ", ".join(map(str, chosen)))
    return tuple(sorted(set(chosen)))


def _claim(output: Path, correction: BiasCorrection, checksums: dict[str, str]) -> None:
    settings = f"{correction.note} channels {list(correction.channels)}"
    earlier = check_owner(output, _COMMAND)
    stale = [
        name
        for name, old in earlier.get("inputs", {}).items()
        if (output / name).exists() and checksums.get(name) != old
    ]
    if stale or earlier.get("settings", settings) != settings:
        cause = f"another {stale[0]}" if stale else f"other settings ({earlier['settings']})"
        raise UserError(f"{output} was made with {cause}. Choose a new output folder.")
    claim_folder(output, _COMMAND, settings=settings, inputs=checksums)


def _correct(path: Path, target: Path, correction: BiasCorrection, image_format: ImageFormat) -> None:
    grid = image_format.grid(path)
    if correction.is_due(grid.note, path):
        corrected = correction.apply(image_format.read(path, grid), grid.spacing, path)
        image_format.write(target, corrected, grid, correction.note)
    else:
        shutil.copyfile(path, target)
