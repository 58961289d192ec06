"""Stock nnU-Net's output as a result: a folder of predictions, or the validation folders of a cross-validation.

An .npz has no geometry. Its axes are in the order of the reader that the plans name, and a folder from
nnUNetv2_ensemble has no plans. The mask was made from the same probabilities, so it shows which order is right.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest, listing, read_json, sha256
from nnunet_unc.io.images.grid import Grid, Reorientation, alignment
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.nnunet import npz
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.folders import FINAL, fold_name
from nnunet_unc.io.nnunet.splits import Split, find_splits
from nnunet_unc.io.output_folder import RUN_FILE
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.layout import Layout
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import (
    CaseInputs,
    CaseRecord,
    MemberRecord,
    Provenance,
    RunRecord,
    RunSettings,
)
from nnunet_unc.results.result import Result, ResultFolder
from nnunet_unc.settings import Average
from nnunet_unc.uncertainty.accessors import MAPS
from nnunet_unc.uncertainty.prediction import Prediction
from nnunet_unc.uncertainty.workspace import Workspace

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
        self.files = files
        self._masks = masks
        self._dataset = dataset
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
        labels = self._dataset.labels
        path = self.path(case)
        grid = self._grid(case)
        order = self._axis_order(case, grid)
        check = _MaskCheck(labels, order.shape)
        total = np.zeros(order.shape, np.float32)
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
        grid = self._grid(case)
        labels = self._dataset.labels
        orders = self._possible_orders(case, grid)
        if _kind(orders) != kind:
            return
        check = _MaskCheck(labels, orders[0].shape)
        mask = self._mask(case, grid)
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


_GATHERED_FOLDS = ("crossval_results_folds_", "ensemble___")
"""How nnUNetv2_find_best_configuration names the folders in which it gathers the folds' validation cases."""


def is_validation_folder(folder: Path) -> bool:
    """Say whether a folder is a MODEL/fold_N/validation, where nnUNetv2_train predicts the fold's held-out cases."""
    return folder.resolve().parent.name.startswith("fold_") and folder.resolve().name.startswith("validation")


class StockResult(Result):
    """Masks that stock nnU-Net wrote, with or without their .npz probabilities, as an ensemble of one member.

    No .pkl is ever opened.

    Args:
        folder: the folder that stands for the whole: the only one, or the model's.
        case_folders: the folders that between them hold each case once.
        dataset: the labels and the file ending of the masks.
    """

    def __init__(self, folder: Path, case_folders: Sequence[Path], dataset: Dataset) -> None:
        self._case_folders = list(case_folders)
        self._masks: dict[str, Path] = {}
        npz_files: dict[str, Path] = {}
        for case_folder in case_folders:
            masks = dataset.masks(case_folder)
            if repeated := sorted(masks.keys() & self._masks.keys()):
                raise UserError(
                    f"{repeated[0]} is in both {self._masks[repeated[0]].parent} and {case_folder}, so these folds "
                    "are no cross-validation. Name validation folders that share no case."
                )
            self._masks |= masks
            npz_files |= {path.stem: path for path in listing(case_folder) if path.suffix == ".npz"}
        self._probabilities = StockProbabilities(dataset, self._masks, npz_files) if npz_files else None
        self._our_result = ResultFolder.open(folder) if (folder / RUN_FILE).is_file() else None

        options = LesionOptions()
        settings = RunSettings(
            average="probabilities",
            maps=list(MAPS) if npz_files else [],
            labels=list(dataset.labels.names),
            threshold=options.threshold,
            connectivity=options.connectivity,
            min_lesion_voxels=options.min_lesion_voxels,
            out_of_fold=self._is_out_of_fold(),
            from_masks=not npz_files,
        )
        run = RunRecord(
            id="stock",
            command="stock",
            settings=settings,
            ensemble=digest([dataset.plans]),
            members=[MemberRecord(name=folder.absolute().name)],
            cases=sorted({*self._masks, *npz_files}),
            images=self._recorded_images(folder),
        )
        super().__init__(folder, dataset, run)

    def _is_out_of_fold(self) -> bool:
        if self._our_result:
            return self._our_result.run.settings.out_of_fold
        folder = self._case_folders[0].resolve()
        if is_validation_folder(folder):
            return folder.parent.name != "fold_all"
        return any(name.startswith(_GATHERED_FOLDS) for name in (folder.name, folder.parent.name))

    def _recorded_images(self, folder: Path) -> str | None:
        if self._our_result:
            images = self._our_result.image_folder()
            return str(images) if images else None
        arguments = folder / "predict_from_raw_data_args.json"
        given = read_json(arguments) if arguments.exists() else {}
        source = given.get("list_of_lists_or_source_folder")
        if not isinstance(source, str):
            return None
        # A relative path holds only in the folder where nnU-Net ran, from which its output folder is this one.
        output = Path(str(given.get("output_folder_or_list_of_truncated_output_files")))
        is_same_place = not output.is_absolute() and output.resolve() == folder.resolve()
        return source if Path(source).is_absolute() or is_same_place else None

    @property
    def input_folders(self) -> list[Path]:
        return [self.folder, *self._case_folders]

    def checkpoints(self) -> list[str]:
        """Those of validation folders are the final checkpoints of their model's numbered folds."""
        folder = self._case_folders[0].resolve()
        if not is_validation_folder(folder):
            return []
        folds = [fold for fold in listing(folder.parents[1]) if fold_name(fold) not in (None, "all")]
        return [sha256(fold / FINAL) for fold in folds if (fold / FINAL).is_file()]

    @cached_property
    def _splits(self) -> list[Split] | None:
        return find_splits(self.dataset, self.folder)

    @cached_property
    def _training_cases(self) -> set[str] | None:
        if self._splits is None:
            return None
        return {case for split in self._splits for case in split.training | split.validation}

    def _fold(self, case: str) -> str | None:
        """Name the fold that predicted an out-of-fold case. Where the folds were gathered, only the splits tell."""
        if not self.run.settings.out_of_fold:
            return None
        if is_validation_folder(folder := self._masks[case].parent):
            return fold_name(folder.resolve().parent)
        return next((str(fold) for fold, split in enumerate(self._splits or ()) if case in split.validation), None)

    def _provenance(self, case: str) -> Provenance:
        if self.run.settings.out_of_fold:
            return Provenance.OUT_OF_FOLD
        if is_validation_folder(self._case_folders[0]):  # fold_all validates on its training cases
            return Provenance.TRAINED_ON
        # nnUNetv2_predict does not record its folds, and by default it uses all of them.
        return Provenance.from_training(None if self._training_cases is None else case in self._training_cases)

    def mask_path(self, case: str) -> Path:
        if case not in self._masks:
            raise UserError(f"{self.folder} has no mask {case}{self.dataset.ending}. Predict the case again.")
        return self._masks[case]

    def has_probabilities(self, case: str) -> bool:
        """Say whether a case has an .npz file."""
        return self._probabilities is not None and case in self._probabilities.files

    def record(self, case: str) -> CaseRecord:
        mask_checksums = list(self.mask_checksums(case).values())
        files = [npz.checksum(self._probabilities.path(case))] if self._probabilities else mask_checksums
        inputs = CaseInputs(files=files, members=[0], context=digest(mask_checksums))  # the mask holds the geometry
        if self._our_result is None:
            return CaseRecord(run=self.run.id, inputs=inputs, provenance=self._provenance(case), fold=self._fold(case))
        ours = self._our_result.record(case)
        return CaseRecord(
            run=self.run.id, inputs=inputs, images=ours.images, provenance=ours.provenance, scan=ours.scan
        )

    def grid(self, case: str) -> Grid:
        return self.dataset.reader.format.grid(self.mask_path(case))

    def case_for_mask(self, name: str) -> CaseResult:
        record = self.record(name)
        grid = self.grid(name)
        layout = Layout(self._masks[name].parent, self.dataset)
        return CaseResult(name, layout, self.run, record, grid, self.thresholds, partial(self._maps, name, grid))

    def _maps(self, case: str, grid: Grid) -> CaseMaps:
        """Stock nnU-Net stores no maps, so they are those of an ensemble of one."""
        maps = CaseMaps.of(combine_members([self], case, grid, "probabilities", None), grid, self.run.settings.maps)
        is_edited = self._probabilities is not None and case in self._probabilities.edited_masks
        return replace(maps, contradicts_mask=is_edited)

    def heads(self, case: str, like: Grid) -> Iterator[np.ndarray]:
        """Yield the probability (z, y, x) of each output of the network on the grid `like`, the background included.

        A plain mask gives probabilities of 0 and 1.
        """
        path = self.mask_path(case)
        grid = self.grid(case)
        labels = self.dataset.labels
        to_like = alignment(grid, like)
        if self._probabilities:
            yield from map(to_like.view, self._probabilities.heads(case, check_mask=self._our_result is None))
            return
        mask = self.dataset.read_mask(path, like)
        if not labels.regions:
            yield (~np.isin(mask, labels.painted)).astype(np.float32)
        for label in labels.names:
            yield labels.mask(mask, label).astype(np.float32)


def combine_members(
    members: Sequence[StockResult], case: str, grid: Grid, average: Average, scratch: Path | None
) -> Prediction:
    """Add each member's stored probabilities of a case to the running moments, on `grid`.

    Moments that do not fit in memory go to the folder `scratch`, or to the system's temporary folder if that is None.
    """
    labels = members[0].dataset.labels
    workspace = Workspace(scratch)
    prediction = Prediction(labels, Reorientation(grid.shape), workspace, average, groups=[0] * len(members))
    for member in members:
        prediction.add_member(workspace.regroup(member.heads(case, grid), (labels.heads, *grid.shape)), logits=False)
    return prediction.finish()
