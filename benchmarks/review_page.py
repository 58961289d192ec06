"""Time `review`, weigh its folder, and time the page in Chromium: on a result of yours, on 500 cases and on specks.

python benchmarks/review_page.py [--result DIR --images DIR]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import cohorts
import numpy as np
from measure import apart, command, show
from playwright.sync_api import sync_playwright

STEPS = {"the next finding after a decision": "r", "the next slice": "PageDown", "the next case": "ArrowRight"}
_DRAWN = "page.viewer.scene !== null"


def _build_crowd(folder: Path) -> None:
    """500 cases of 60 x 100 x 100 voxels with 40 lesions each."""
    import fakes

    mask = np.zeros((60, 100, 100), bool)
    for corner in np.array(list(np.ndindex(2, 5, 4))) * (28, 19, 24) + 6:
        mask[tuple(slice(start, start + 4) for start in corner)] = True
    fakes.make_members(folder, {"c0": cohorts.members(mask, 3)})
    fakes.save(folder / "images/c0_0000.nii.gz", (500 + 100 * fakes.noise(mask.shape)).astype(np.int16))
    for path in list(folder.glob("*/c0*")):
        for number in range(1, 500):
            path.with_name(f"c{number}{path.name[2:]}").hardlink_to(path)


def _build_specks(folder: Path) -> None:
    """One case with 50,000 lesions of one voxel."""
    import fakes

    members = np.full((3, 40, 100, 100), 0.001)
    members[:, ::2, ::2, ::2] = np.random.default_rng(0).uniform(0.55, 0.99, (3, 20, 50, 50))
    fakes.make_members(folder, {"specks": members})
    fakes.save(folder / "images/specks_0000.nii.gz", (500 + 100 * fakes.noise(members.shape[1:])).astype(np.int16))


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def browse(page_path: Path) -> None:
    """Print how long it takes until the pictures are drawn."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(page_path.as_uri())
        page.wait_for_function(f"() => {_DRAWN}")
        print(f"  opening the page: {time.perf_counter() - start:.2f} s")
        for name, key in STEPS.items():
            page.wait_for_selector('#views[aria-busy="false"]')
            start = time.perf_counter()
            page.keyboard.press(key)
            page.wait_for_function(f"() => {_DRAWN}")
            print(f"  {name}: {time.perf_counter() - start:.2f} s")


def run(name: str, result: Path, images: Path, output: Path) -> None:
    show(f"review, {name}", command("review", "-i", result, "--images", images, "-o", output))
    print(f"  its folder: {megabytes(output):.1f} MB for {megabytes(images):.1f} MB of images")
    browse(output / "review.html")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--result", type=Path, help="time only this result")
    parser.add_argument("--images", type=Path, help="its images")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.result:
            run(arguments.result.name, arguments.result, arguments.images, Path(scratch))
            return
        for name, build in {"50,000 specks": _build_specks, "500 cases": _build_crowd}.items():
            folder = Path(scratch, name)
            apart(build, folder)
            command(
                "combine",
                "-i",
                *sorted(folder.glob("m?")),
                "--maps",
                "probability",
                "variance",
                "lesions",
                "-o",
                folder / "out",
            )
            run(name, folder / "out", folder / "images", folder / "review")


if __name__ == "__main__":
    main()
