"""Stock nnU-Net's .npz probabilities, checked against the mask beside them.

An .npz has no geometry. Its axes are in the order of the reader that the plans name, and a folder from
nnUNetv2_ensemble has no plans. The mask was made from the same probabilities, so it shows which order is right.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io import npz
from nnunet_unc.io.dataset import Dataset
from nnunet_unc.io.grid import Grid, Reorientation
from nnunet_unc.io.labels import LabelScheme

_SUM_TOLERANCE = 0.01
_UNDECIDED = 2**16 - 1
_AGAIN = "Predict the case again with --save_probabilities"


class _MaskCheck:
    """The label map that a case's probabilities imply, built one head at a time in the order of the .npz's axes.

    A voxel where no exclusive class has a probability above 0.5 stays undecided, and agrees with any mask.
    """

    def __init__(self, labels: LabelScheme, shape: tuple[int, ...]) -> None:
        self._values = iter(labels.painted if labels.regions else (0, *labels.painted))
        self._label_map = np.full(shape, 0 if labels.regions else _UNDECIDED, np.uint16)

    def add(self, head: np.ndarray) -> None:
        np.putmask(self._label_map, head > 0.5, next(self._values))

    def mismatches(self, mask: np.ndarray) -> int:
        """Count the voxels where a mask, in the same axis order, contradicts the probabilities."""
        return int(np.count_nonzero(self._label_map[self._label_map != mask] != _UNDECIDED))

    def unsupported_share(self, mask: np.ndarray) -> float:
        """Return the share of a mask's foreground that the probabilities contradict."""
        foreground = mask > 0
        implied = self._label_map[foreground]
        return float(np.mean((implied != mask[foreground]) & (implied != _UNDECIDED))) if len(implied) else 0.0


class StockProbabilities:
    """The .npz `files` of a stock result and the `masks` beside them, both by case.

    Attributes:
        edited_masks: of the cases that `heads` has checked, those whose mask is not the one that the .npz gives.
    """

    def __init__(self, dataset: Dataset, masks: Mapping[str, Path], files: Mapping[str, Path]) -> None:
        self.files, self._masks, self._dataset = files, masks, dataset
        self.edited_masks: set[str] = set()
        self._chosen: dict[tuple[object, ...], int] = {}

    def path(self, case: str) -> Path:
        """Return the path of a case's .npz, or raise `UserError` if it has none."""
        if case not in self.files:
            raise UserError(f"{self._masks[case].with_name(f'{case}.npz')} is missing. {_AGAIN}.")
        return self.files[case]

    def heads(self, case: str, *, check_mask: bool) -> Iterator[np.ndarray]:
        """Yield the probability of each output of the network, as (z, y, x) on the grid of the case's mask.

        After the last one, `UserError` is raised if exclusive classes do not sum to 1, or if `check_mask` is true and
        the probabilities do not fit the mask.
        """
        labels, path, grid = self._dataset.labels, self.path(case), self._grid(case)
        order = self._axis_order(case, grid)
        check, total = _MaskCheck(labels, order.shape), np.zeros(order.shape, np.float32)
        for head in npz.read_heads(path, (labels.heads, *order.shape)):
            check.add(head)
            total += head
            yield order.restore(head)
        if not labels.regions and not 1 - _SUM_TOLERANCE <= total.min() <= total.max() <= 1 + _SUM_TOLERANCE:
            raise UserError(
                f"The classes in {path} sum to between {total.min():.3g} and {total.max():.3g}, so they are no "
                f"probabilities of the exclusive labels in dataset.json. {_AGAIN}, or correct dataset.json."
            )
        if check_mask:
            self._require_fit(case, check, order, self._mask(case, grid))

    def _grid(self, case: str) -> Grid:
        return self._dataset.reader.format.grid(self._masks[case])

    def _mask(self, case: str, grid: Grid) -> np.ndarray:
        return self._dataset.read_mask(self._masks[case], grid)

    def _require_fit(self, case: str, check: _MaskCheck, order: Reorientation, mask: np.ndarray) -> None:
        """A mask that was postprocessed or edited passes, unless another axis order fits it better."""
        mismatches = check.mismatches(order.view(mask))
        if not mismatches:
            return
        if any(2 * check.mismatches(other.view(mask)) < mismatches for other in _orders_like(order)):
            raise UserError(
                f"{self.path(case)} has its axes in another order than the reader in plans.json gives for "
                f"{self._masks[case]}. Put the plans.json of the model that predicted it into the folder."
            )
        if check.unsupported_share(order.view(mask)) > 0.5:
            raise UserError(
                f"{self.path(case)} contradicts most of {self._masks[case]}, so they are not of one prediction. "
                f"{_AGAIN}."
            )
        self.edited_masks.add(case)

    def _possible_orders(self, case: str, grid: Grid) -> list[Reorientation]:
        orders = self._dataset.probability_layouts(grid)
        if len(orders) == 1:
            return orders
        shape = npz.read_shape(self.path(case))[1:]
        return [order for order in orders if order.shape == shape] or orders[:1]

    def _axis_order(self, case: str, grid: Grid) -> Reorientation:
        """Without plans, take the order that fits this case's mask or, if that is empty, the mask of a case like it."""
        orders = self._possible_orders(case, grid)
        if len(orders) == 1:
            return orders[0]
        kind = _kind(orders)
        for other in dict.fromkeys([case, *self.files]):
            if kind in self._chosen:
                break
            try:
                self._try_to_choose(other, kind)
            except UserError:
                if other == case:
                    raise
        if kind not in self._chosen:
            raise UserError(
                f"{self.path(case).parent} has no plans.json, and no mask in it shows the axis order of "
                f"{self.path(case).name}. Put the plans.json of the model that predicted it into the folder."
            )
        return orders[self._chosen[kind]]

    def _try_to_choose(self, case: str, kind: tuple[object, ...]) -> None:
        if case not in self._masks:
            return
        grid, labels = self._grid(case), self._dataset.labels
        orders = self._possible_orders(case, grid)
        if _kind(orders) != kind:
            return
        check, mask = _MaskCheck(labels, orders[0].shape), self._mask(case, grid)
        for head in npz.read_heads(self.path(case), (labels.heads, *orders[0].shape)):
            check.add(head)
        mismatches = [check.mismatches(order.view(mask)) for order in orders]
        fewest, next_fewest = sorted(mismatches)[:2]
        if 2 * fewest < next_fewest:
            self._chosen[kind] = mismatches.index(fewest)


def _kind(orders: Sequence[Reorientation]) -> tuple[object, ...]:
    """Cases that are stored in one orientation have the same orders to choose from, whatever their size."""
    return tuple((order.axes, order.flips) for order in orders)


def _orders_like(order: Reorientation) -> Iterable[Reorientation]:
    """Yield every permutation and flip of the axes that gives the same shape as `order`."""
    for axes in itertools.permutations(range(3)):
        for flips in itertools.product((False, True), repeat=3):
            if (other := Reorientation(order.full_shape, axes, flips)).shape == order.shape:
                yield other
