"""The commands that need no network, at their usual size and at ten times the cases, members, lesions or classes."""

import json
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cohorts
import numpy as np
from measure import Cost, apart, call, command, show, timed

from nnunet_unc.runtime.parallel import default_workers

SMALL = (slice(60, 120), slice(60, 160), slice(40, 140))
COHORTS = {  # cases, members, classes, the part of the 182x218x182 mask, and how often it is repeated along z
    "brain": (4, 5, 1, (), 1),
    "small": (10, 5, 1, SMALL, 1),
    "small, 10x cases": (100, 5, 1, SMALL, 1),
    "small, 10x members": (10, 50, 1, SMALL, 1),
    "small, 10x lesions and voxels": (10, 5, 1, SMALL, 10),
    "small, 10x classes": (10, 5, 10, SMALL, 1),
}
_DISTINCT = 2
_STOCK_ENSEMBLE = "nnUNetv2_ensemble --save_npz"


def _build(
    folder: Path, data: Path, cases: int, count: int, classes: int, part: tuple[slice, ...], repeats: int
) -> None:
    """Only a few cases and members differ; the others are links to them."""
    import fakes

    labels = {"background": 0} | {f"class{value}": value for value in range(1, classes + 1)}
    maps = {}
    for number, path in enumerate(sorted((data / "masks/ms").glob("*.nii.gz"))[:_DISTINCT]):
        mask = np.tile(cohorts.read_mask(path)[part], (repeats, 1, 1))
        masks = [np.roll(mask, 9 * shift, 2) for shift in range(classes)]
        odds = np.array([cohorts.members(shifted, 5, seed) for seed, shifted in enumerate(masks)]).swapaxes(0, 1)
        odds = np.concatenate([np.ones_like(odds[:, :1]), odds / (1.0000001 - odds)], axis=1)
        maps[f"c{number}"] = odds / odds.sum(axis=1, keepdims=True)
        fakes.save(folder / f"labels/c{number}.nii.gz", np.argmax([0 * mask, *masks], axis=0).astype(np.uint8))
        image = 500 + 200 * maps[f"c{number}"][0, 1] + 30 * fakes.noise(mask.shape)
        fakes.save(folder / f"images/c{number}_0000.nii.gz", image.astype(np.int16))
    for member in fakes.make_members(folder, maps, labels):
        for case in maps:
            _write_properties(member / f"{case}.nii.gz")
    for path in list(folder.glob("*/c[0-9]*")):
        for number in range(int(path.name[1]) + _DISTINCT, cases, _DISTINCT):
            path.with_name(f"c{number}{path.name[2:]}").hardlink_to(path)
    for number in range(5, count):
        shutil.copytree(
            folder / f"m{number % 5}", folder / f"m{number}", copy_function=lambda a, b: Path(b).hardlink_to(a)
        )


def _write_properties(mask: Path) -> None:
    """For nnUNetv2_ensemble."""
    import pickle

    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

    mask.with_name(mask.name.replace(".nii.gz", ".pkl")).write_bytes(pickle.dumps(SimpleITKIO().read_seg(str(mask))[1]))


def _only_files(read: list[Path], write: list[Path], scratch: Path) -> Callable[[], Any]:
    """Reading and writing alone, with the code and the threads that the commands use for it."""
    from nnunet_unc.io.images import nifti
    from nnunet_unc.io.images.grid import whole_box
    from nnunet_unc.io.images.medical import Itk
    from nnunet_unc.io.nnunet import npz

    shape = np.load(read[0])["probabilities"].shape if write else None  # of stock's .npz files
    distinct = {path.stat().st_size: path for path in write}
    held = {size: (Itk().read(path, grid := Itk().grid(path)), grid) for size, path in distinct.items()}

    def one(number: int) -> None:
        if number >= len(read):
            values, grid = held[write[number - len(read)].stat().st_size]
            nifti.write_box(scratch / f"{number}.nii.gz", values, whole_box(grid.shape), 0, grid)
        elif read[number].suffix == ".npz":
            if shape:
                list(npz.read_heads(read[number], shape))
            else:
                with np.load(read[number]) as archive:
                    dict(archive)
        else:
            Itk().read(read[number], Itk().grid(read[number]))

    scratch.mkdir(exist_ok=True)
    return lambda: len(list(ThreadPoolExecutor(default_workers()).map(one, range(len(read) + len(write)))))


def _stock_ensemble(members: list[Path], folder: Path) -> Cost:
    flags = ["-o", folder / "stock", "--save_npz", "-np", default_workers()]
    return command("-i", *members, *flags, program="nnUNetv2_ensemble")


def _in_python(folder: Path) -> dict[str, Cost]:
    """Time the commands' functions one after the other in one process, as a script calls them."""
    from nnunet_unc import apply, calibrate, combine, write_report, write_review

    own, labels, images = folder / "python", folder / "labels", folder / "images"
    steps = {
        "combine": lambda: combine(sorted(folder.glob("m[0-9]*")), own / "out"),
        "report": lambda: write_report(own / "out", labels, own / "report", images=images),
        "review": lambda: write_review(own / "out", images, own / "review"),
        "calibrate": lambda: calibrate(own / "out", labels, own / "fit.json", held_out=True) and None,
        "apply": lambda: apply(own / "out", own / "applied", calibration=own / "fit.json"),
    }
    return {name: timed(step) for name, step in steps.items()}


def run(folder: Path, data: Path, name: str) -> None:
    apart(_build, folder, data, *COHORTS[name])
    members, out = sorted(folder.glob("m[0-9]*")), folder / "out"
    images, reference = ["--images", folder / "images"], ["--reference", folder / "labels"]
    combine = command("combine", "-i", *members, "-o", out)
    files = call(_only_files, sorted(folder.glob("m*/*.npz")), sorted(out.rglob("*.nii.gz")), folder / "scratch")
    show(f"combine, {name}", combine, "its files alone", files)
    if name in ("brain", "small"):
        show(f"combine, {name}", combine, _STOCK_ENSEMBLE, _stock_ensemble(members, folder))
        for step, cost in apart(_in_python, folder).items():
            show(f"  {step} in Python", cost)
    read = [*out.rglob("*.nii.gz"), *out.glob("members/*.npz"), *folder.glob("labels/*")]
    report = command("report", "-i", out, *reference, *images, "-o", folder / "report")
    show(f"report, {name}", report, "reading its files", call(_only_files, read, [], folder / "scratch"))
    show(f"review, {name}", command("review", "-i", out, *images, "-o", folder / "review"))
    show(
        f"calibrate, {name}",
        command("calibrate", "-i", out, *reference, "--held-out", "-o", folder / "calibration.json"),
    )
    show(
        f"apply, {name}",
        command("apply", "-i", out, "-o", folder / "applied", "--calibration", folder / "calibration.json"),
    )
    if name.startswith("small") and name != "small, 10x classes":
        explain = ["explain", "--train", out, *images, *reference, "--atlas", "none", "--seeds", 1]
        show(f"explain --seeds 1, {name}", command(*explain, "-o", folder / "explanation"))


def _build_crowd(folder: Path, cases: int) -> None:
    import fakes

    mask = np.zeros((32, 64, 64), bool)
    for corner in np.array(list(np.ndindex(2, 5, 4))) * (14, 12, 15) + 4:
        mask[tuple(slice(start, start + 4) for start in corner)] = True
    arguments = {"list_of_lists_or_source_folder": str(fakes.make_images(folder / "images", ["c0"], shape=mask.shape))}
    for member in fakes.make_members(folder, {"c0": cohorts.members(mask, 3)}):
        _write_properties(member / "c0.nii.gz")
        (member / "predict_from_raw_data_args.json").write_text(json.dumps(arguments))
    fakes.save(folder / "labels/c0.nii.gz", mask.astype(np.uint8))
    for path in list(folder.glob("*/c0*")):
        for number in range(1, cases):
            path.with_name(f"c{number}{path.name[2:]}").hardlink_to(path)


def crowd(folder: Path) -> None:
    """Time the commands on 1,000 small cases, where what counts is the cost of a case and not that of a voxel."""
    apart(_build_crowd, folder, 1000)
    members, out, fit = sorted(folder.glob("m?")), folder / "out", folder / "calibration.json"
    applied, reference = folder / "applied", ["--reference", folder / "labels"]
    combine = command("combine", "-i", *members, "-o", out)
    show("combine, 1,000 cases, 40,000 lesions", combine, _STOCK_ENSEMBLE, _stock_ensemble(members, folder))
    show("calibrate on them", command("calibrate", "-i", out, *reference, "--held-out", "-o", fit))
    show("apply to them", command("apply", "-i", out, "--calibration", fit, "-o", applied))
    show("report on them", command("report", "-i", out, *reference, "-o", folder / "report"))
    show("triage of them", command("triage", "-i", applied, "-o", folder / "triage"))
    show("review of them", command("review", "-i", applied, "--images", folder / "images", "-o", folder / "review"))
    show("export of them for Slicer", command("export", "-i", applied, "--format", "slicer", "-o", folder / "slicer"))


def start_up(data: Path, folder: Path) -> None:
    show(
        "nnunet-unc --help", command("--help"), "nnUNetv2_predict --help", command("--help", program="nnUNetv2_predict")
    )
    images = data / "raw/Dataset501_MSFlair/imagesTs"
    show("correct-bias, 3 scans of 256x256x20", command("correct-bias", "-i", images, "-o", folder / "corrected"))
