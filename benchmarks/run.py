"""Time every command and public function beside its peer. The last column is the peer's time over ours.

python benchmarks/run.py --data DIR          everything, on the CPU; DIR is as in docs/performance.md
python benchmarks/run.py --data DIR lesions  one part
python benchmarks/run.py --device cuda       equality with stock nnU-Net and the speed ratios on a GPU
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import arrays
import commands
import export
import network
import surface


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="the starts of the parts' names (default: all)")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    data, device = arguments.data, arguments.device
    parts: dict[str, Callable[[Path], None]] = {}
    for name in ["small", "medium"] if device == "cpu" else network.SIZES:
        for part in (network.each_member, network.whole_command):
            parts[f"{part.__name__} {name}"] = partial(part, size=network.SIZES[name], device=device)
    parts["memory"] = lambda folder: network.memory(folder, device)
    if data:
        parts["start-up"] = lambda folder: commands.start_up(data, folder)
        parts["export"] = lambda folder: export.run(folder, data)
        parts["crowd"] = commands.crowd
        parts["nodules"] = lambda folder: network.nodules(folder, data, device)
        for part in (arrays.lesions, surface.surfaces, arrays.calibration, arrays.radiomics, arrays.regression):
            parts[part.__name__] = lambda _, part=part: part(data)
        for name in commands.COHORTS:
            parts[f"commands {name}."] = lambda folder, name=name: commands.run(folder, data, name)
    chosen = [name for name in parts if name.startswith(tuple(arguments.parts or [""]))]
    if not chosen:
        parser.error(f"choose from: {'; '.join(parts)}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), folder))
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
