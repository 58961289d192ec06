"""Time every command and public function beside its peer. The last column is the peer's time over ours.

python benchmarks/run.py --data DIR          everything, on the CPU; DIR is as in docs/performance.md
python benchmarks/run.py --data DIR lesions  one part
python benchmarks/run.py --device cuda       `predict` on a GPU, at length; device_check.py is the short check
"""

import argparse
import importlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import network

Part = Callable[[Path], None]
"""A benchmark, which takes an empty folder to work in."""


def _run(module: str, function: str, *arguments: object) -> None:
    """Import a benchmark only when it runs, since most import peers that are no dependencies of the package."""
    getattr(importlib.import_module(module), function)(*arguments)


def _network_parts(device: str) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for name in ["small", "medium"] if device == "cpu" else network.SIZES:
        for part in (network.each_member, network.whole_command):
            parts[f"{part.__name__} {name}"] = partial(part, size=network.SIZES[name], device=device)
    parts["memory"] = partial(network.memory, device=device)
    return parts


def _data_parts(data: Path, device: str) -> dict[str, Part]:
    return {
        "start-up": lambda folder: _run("commands", "start_up", data, folder),
        "export": lambda folder: _run("export", "run", folder, data),
        "crowd": lambda folder: _run("commands", "crowd", folder),
        "nodules": lambda folder: network.nodules(folder, data, device),
        "lesions": lambda _: _run("arrays", "lesions", data),
        "surfaces": lambda _: _run("surface", "surfaces", data),
        "calibration": lambda _: _run("arrays", "calibration", data),
        "radiomics": lambda _: _run("arrays", "radiomics", data),
        "regression": lambda _: _run("arrays", "regression", data),
    }


def _cohort_parts(data: Path) -> dict[str, Part]:
    import commands

    return {f"commands {name}.": partial(commands.run, data=data, name=name) for name in commands.COHORTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="the starts of the parts' names (default: all)")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    starts = tuple(arguments.parts or [""])
    parts = _network_parts(arguments.device)
    if arguments.data:
        parts |= _data_parts(arguments.data, arguments.device)
        if any("commands".startswith(start.partition(" ")[0]) for start in starts):
            parts |= _cohort_parts(arguments.data)
    chosen = [name for name in parts if name.startswith(starts)]
    if not chosen:
        cohorts = _cohort_parts(arguments.data) if arguments.data else {}
        parser.error(f"choose from: {'; '.join(parts | cohorts)}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), folder))
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
