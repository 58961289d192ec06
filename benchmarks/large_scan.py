"""Everything but the forward pass on a CT of 512 x 512 x 400 voxels, beside stock nnU-Net's export with probabilities.

python benchmarks/large_scan.py --data DIR [--device cuda]

`nnunet_unc.predict` runs as it does for a user, except that a stand-in takes the forward pass's place and its time is
left out. The stand-in draws the organs of DIR/abdomen, enlarged: a class's logit is 0 on its surface, and changes by 3
for each millimetre, up to 10 inside and down to --floor outside. Each member moves each organ by up to a voxel.
Stock's export is timed on some central slices, and scaled to the scan.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from measure import apart, call
from scipy import ndimage

SPACING = np.array([1, 0.75, 0.75])
PATCH = (128, 128, 128)
_SLOPE, _CEILING = 3, 10
_DISTANCE_SPACING = 3
"""The distances to an organ's surface are computed on a grid of so many millimetres."""
_STOCK_VALUES = 10**8
"""Stock exports as many slices as have about so many probabilities."""


@dataclass(frozen=True)
class Scenario:
    """A scan of `shape` (z, y, x), and a model of so many `classes`, the background included."""

    folder: Path
    classes: int
    members: int
    shape: tuple[int, ...]
    full_resolution: bool
    floor: float
    device: str

    @property
    def network_spacing(self) -> np.ndarray:
        return SPACING if self.full_resolution else np.full(3, 1.5)

    @property
    def network_shape(self) -> tuple[int, ...]:
        return tuple(np.round(self.shape * SPACING / self.network_spacing).astype(int).tolist())


def _anatomy(data: Path, classes: int) -> np.ndarray:
    """Return a label map (z, y, x) of the largest organs. For more classes than those, mirrored copies are stacked."""
    import fakes

    organs = fakes.load(data / "abdomen/example_seg.nii.gz").astype(int)
    by_size = np.argsort(-np.bincount(organs.ravel())[1:])[:39] + 1
    copies = []
    for copy, first in enumerate(range(1, classes, len(by_size))):
        values = np.zeros(organs.max() + 1, np.uint8)
        count = min(len(by_size), classes - first)
        values[by_size[:count]] = first + np.arange(count)
        copies.append(values[organs[::-1] if copy % 2 else organs])
    return np.concatenate(copies)


def _build(scenario: Scenario, data: Path) -> None:
    """Write the scan, the model, and each class's logits on the network's grid within a box."""
    import fakes
    import torch

    def resized(values: np.ndarray, shape: Any, mode: str) -> torch.Tensor:
        tensor = torch.tensor(values, dtype=torch.float32)[None, None]
        return torch.nn.functional.interpolate(tensor, [int(size) for size in shape], mode=mode)[0, 0]

    coarse_shape = np.round(scenario.shape * SPACING / _DISTANCE_SPACING)
    anatomy = resized(_anatomy(data, scenario.classes), coarse_shape, "nearest").numpy().astype(np.uint8)
    zoom, margin = scenario.network_shape / coarse_shape, int(-scenario.floor / _SLOPE / _DISTANCE_SPACING) + 2
    heads = {}
    for head, tight in enumerate(ndimage.find_objects(anatomy + 1)):
        if tight is None:
            continue
        box = tuple(slice(max(part.start - margin, 0), part.stop + margin) for part in tight)
        inside = anatomy[box] == head
        depth = np.where(inside, ndimage.distance_transform_edt(inside), 1 - ndimage.distance_transform_edt(~inside))
        logits = (_SLOPE * _DISTANCE_SPACING * (depth - 0.5)).clip(scenario.floor, _CEILING)
        if head == 0:  # so that no probability is the same throughout
            logits += np.random.default_rng(0).normal(0, 0.5, logits.shape)
        corner = np.round(zoom * [part.start for part in box]).astype(int).tolist()
        heads[head] = corner, resized(logits, np.round(zoom * inside.shape), "trilinear").half()
    torch.save(heads, scenario.folder / "logits.pt")

    image = resized(100.0 + anatomy, scenario.shape, "nearest").to(torch.int16).numpy()
    fakes.save(scenario.folder / "images/a_0000.nii.gz", image, np.diag([*SPACING[::-1], 1]))
    labels = {"background": 0} | {f"organ{value}": value for value in range(1, scenario.classes)}
    plans = fakes.plans_json(patch=_patch(scenario), spacing=scenario.network_spacing.tolist())
    # The order of the scan's resampling changes nothing after it, and stock's cubic one takes half a minute.
    plans["configurations"]["net"]["resampling_fn_data_kwargs"]["order"] = 0
    fakes.make_model(scenario.folder / "model", plans, fakes.dataset_json(labels), folds=range(scenario.members))


def _patch(scenario: Scenario) -> tuple[int, ...]:
    return tuple(min(side, size // 2 * 2) for side, size in zip(PATCH, scenario.network_shape, strict=True))


class _Organs:
    """The stand-in for a network. It knows a tile's place from the order in which tiles come."""

    def __init__(self, scenario: Scenario) -> None:
        import torch
        from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

        self._scenario, self._heads = scenario, torch.load(scenario.folder / "logits.pt", scenario.device)
        starts = compute_steps_for_sliding_window(scenario.network_shape, _patch(scenario), 0.5)
        self._tiles = itertools.product(range(scenario.members), itertools.product(*starts))

    def draw(self, logits: Any, member: int, corner: tuple[int, ...]) -> None:
        """Fill `logits` (classes, z, y, x) with a member's logits from the voxel `corner` on."""
        logits.fill_(self._scenario.floor)
        moves = np.random.default_rng(member).integers(-1, 2, (len(logits), 3))
        moves[0] = 0
        for head, (box_corner, values) in self._heads.items():
            offset = box_corner + moves[head] - corner
            start, stop = np.maximum(offset, 0), np.minimum(offset + values.shape, logits.shape[1:])
            if (start < stop).all():
                logits[head, *map(slice, start, stop)] = values[*map(slice, start - offset, stop - offset)]

    def __call__(self, tiles: Any) -> Any:
        import torch

        dtype = torch.bfloat16 if self._scenario.device == "cpu" else torch.float16
        shape = (len(tiles), self._scenario.classes, *tiles.shape[2:])
        batch = torch.empty(shape, dtype=dtype, device=self._scenario.device, memory_format=torch.channels_last_3d)
        for logits in batch:
            self.draw(logits, *next(self._tiles))
        return batch


class _Stopwatch:
    """The seconds of several steps by name, on the clock and on the processors. Steps may be nested."""

    def __init__(self, device: str) -> None:
        self.clock: Counter[str] = Counter()
        self.processor: Counter[str] = Counter()
        self._device = device

    def _now(self) -> tuple[float, float]:
        import torch

        if self._device != "cpu":
            getattr(torch, torch.device(self._device).type).synchronize()
        return time.perf_counter(), time.process_time()

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        clock_before, processor_before = self._now()
        yield
        clock, processor = self._now()
        self.clock[name] += clock - clock_before
        self.processor[name] += processor - processor_before

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that counts as a step."""

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            with self.step(name):
                return function(*arguments, **keywords)

        return wrapper

    def timed_items(self, name: str, function: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        """Return a generator function for which the making of each item counts as a step."""

        def wrapper(*arguments: Any) -> Iterator[Any]:
            next_item = self.timed(name, next)
            items = function(*arguments)
            while (item := next_item(items, None)) is not None:
                yield item

        return wrapper


def _ours(scenario: Scenario) -> Callable[[], _Stopwatch]:
    import nnunet_unc
    from nnunet_unc.inference.network import MemberNetwork
    from nnunet_unc.inference.sliding_window import SlidingWindowPredictor
    from nnunet_unc.inference.source import NetworkSource
    from nnunet_unc.pipeline import run
    from nnunet_unc.uncertainty.prediction import Prediction

    folder, organs, watch = scenario.folder, _Organs(scenario), _Stopwatch(scenario.device)
    options = {"device": scenario.device, "mirror": False, "plain_network": True, "tune_process": True}
    ensemble = nnunet_unc.Ensemble(folder / "model", folds=range(scenario.members), **options)

    def work() -> _Stopwatch:
        with (
            mock.patch.object(MemberNetwork, "__call__", watch.timed("stand-in", lambda _, tiles: organs(tiles))),
            mock.patch.object(
                SlidingWindowPredictor, "logits", watch.timed_items("tiles", SlidingWindowPredictor.logits)
            ),
            mock.patch.object(Prediction, "add_member", watch.timed("members", Prediction.add_member)),
            mock.patch.object(Prediction, "finish", watch.timed("finish", Prediction.finish)),
            mock.patch.object(NetworkSource, "read", watch.timed("read", NetworkSource.read)),
            mock.patch.object(run, "write_case", watch.timed("write", run.write_case)),
        ):
            nnunet_unc.predict(ensemble, folder / "images", folder / "out")
        return watch

    return work


def _stock_slices(scenario: Scenario) -> int:
    """Return a multiple of 3, which is a whole number of slices for the network too."""
    return min(scenario.shape[0], 3 * max(1, round(_STOCK_VALUES / scenario.classes / np.prod(scenario.shape[1:]) / 3)))


def _stock(scenario: Scenario) -> Callable[[], None]:
    import torch
    from nnunetv2.inference.export_prediction import export_prediction_from_logits
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    shape = (_stock_slices(scenario), *scenario.shape[1:])
    depth, *plane = scenario.network_shape
    logits = torch.empty(scenario.classes, round(shape[0] * depth / scenario.shape[0]), *plane, dtype=torch.float16)
    _Organs(replace(scenario, device="cpu")).draw(logits, 0, (depth // 2, 0, 0))
    plans = PlansManager(str(scenario.folder / "model/plans.json"))
    dataset = json.loads((scenario.folder / "model/dataset.json").read_text())
    properties = {
        "spacing": SPACING.tolist(),
        "shape_before_cropping": shape,
        "shape_after_cropping_and_before_resampling": shape,
        "bbox_used_for_cropping": [[0, size] for size in shape],
        "sitk_stuff": {"spacing": SPACING[::-1].tolist(), "origin": (0, 0, 0), "direction": np.eye(3).ravel().tolist()},
    }
    return lambda: export_prediction_from_logits(
        logits,
        properties,
        plans.get_configuration("net"),
        plans,
        dataset,
        str(scenario.folder / "stock"),
        save_probabilities=True,
        num_threads_torch=torch.get_num_threads(),
    )


def measure(scenario: Scenario, data: Path, *, with_stock: bool = True) -> None:
    """Run one scenario in processes of its own, and print what it took."""
    apart(_build, scenario, data)
    cost, members = call(_ours, scenario), scenario.members
    size = sum(path.stat().st_size for path in (scenario.folder / "out").rglob("*") if path.is_file())
    print(
        f"{' x '.join(map(str, scenario.shape[::-1]))}, {scenario.classes} classes, {members} members, network at "
        f"{' x '.join(map(str, scenario.network_shape[::-1]))}: {cost.megabytes:.0f} MB of memory at most, "
        f"{size / 2**20:.0f} MB written"
    )

    def parts(seconds: Counter[str]) -> dict[str, float]:
        return {
            "a member: blending its tiles": (seconds["tiles"] - seconds["stand-in"]) / members,
            "a member: resampling, moments, storing": (seconds["members"] - seconds["tiles"]) / members,
            "a case: finishing the moments": seconds["finish"],
            "a case: lesions and writing": seconds["write"],
            "all of these": seconds["members"] - seconds["stand-in"] + seconds["finish"] + seconds["write"],
            "not counted: reading and preprocessing": seconds["read"],
        }

    on_clock, on_processors = parts(cost.result.clock), parts(cost.result.processor)
    for name, seconds in on_clock.items():
        print(f"  {name:42}{seconds:8.2f} s ({on_processors[name]:.2f} s of processor time)", flush=True)
    if with_stock:
        slices = _stock_slices(scenario)
        export = call(_stock, scenario).seconds * scenario.shape[0] / slices
        ratio = export / on_clock["all of these"]
        print(f"  {f'one export by stock, scaled from {slices} slices':42}{export:8.2f} s")
        print(
            f"  that is {ratio:.1f}x all of ours, and an export for each member is {members * ratio:.1f}x", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--classes", type=int, nargs="+", default=[20, 117])
    parser.add_argument("--members", type=int, default=5)
    parser.add_argument("--slices", type=int, default=400)
    parser.add_argument("--full-resolution", action="store_true", help="the network has the scan's spacing, not 1.5 mm")
    parser.add_argument("--floor", type=float, default=-25, help="the lowest logit; at -7 no class is ever negligible")
    parser.add_argument("--no-stock", action="store_true")
    arguments = parser.parse_args()
    for classes in arguments.classes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), folder))
            scenario = Scenario(
                folder=Path(folder),
                classes=classes,
                members=arguments.members,
                shape=(arguments.slices, 512, 512),
                full_resolution=arguments.full_resolution,
                floor=arguments.floor,
                device=arguments.device,
            )
            measure(scenario, arguments.data, with_stock=not arguments.no_stock)


if __name__ == "__main__":
    main()
