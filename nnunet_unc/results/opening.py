"""Opening whatever folder of predictions a user names."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath, as_list, distinct_names, listing
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.folders import fold_name
from nnunet_unc.io.output_folder import RUN_FILE
from nnunet_unc.results.result import Result, ResultFolder
from nnunet_unc.results.stock import StockResult, is_validation_folder

logger = logging.getLogger(__name__)


def open_result(folder: StrPath | Sequence[StrPath]) -> Result:
    """Open a folder of predictions, to read its cases.

    Args:
        folder: a result folder of `predict`, `combine` or `apply`; an output folder of stock nnU-Net, with or without
            probabilities; or a model's folder or its fold_N/validation folders, which are one out-of-fold result.

    Returns:
        The `Result`, whose method `case` gives one case's mask, maps and tables.
    """
    results = open_runs(as_list(folder))
    if len(results) > 1:
        raise UserError(
            f"{' and '.join(results)} are different runs. Give one folder, or the validation folders of one model."
        )
    return next(iter(results.values()))


def open_runs(folders: Sequence[StrPath], reference: Path | None = None) -> dict[str, Result]:
    """Open several runs, named by their folders with only those parent folders that tell them apart.

    A folder of masks without a dataset.json takes that of another run, or of the raw dataset that `reference` lies in.
    """
    groups = _group_folders(folders)
    described = [*groups, *([reference.absolute().parent] if reference else [])]
    results = {
        folder: ResultFolder.open(folder) if (folder / RUN_FILE).is_file() else _open_stock(folder, parts, described)
        for folder, parts in groups.items()
    }
    for result in results.values():
        first = next(iter(results.values()))
        first.dataset.require_same_labels(result.dataset, first.folder, result.folder)
    return dict(zip(distinct_names(list(results)), results.values(), strict=True))


def open_members(folders: Sequence[StrPath]) -> list[StockResult]:
    """Open folders as the members of an ensemble. One of our results counts by its masks and its stock .npz files."""
    groups = _group_folders(folders)
    return [_open_stock(folder, parts, list(groups)) for folder, parts in groups.items()]


def _group_folders(folders: Sequence[StrPath]) -> dict[Path, list[Path]]:
    """Map the folder that stands for each run to the folders that hold its cases."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (a link keeps its own name)
    if not paths:
        raise UserError("Give at least one folder.")
    resolved = [path.resolve() for path in paths]
    by_model: dict[Path, list[Path]] = {}
    for path, target in zip(paths, resolved, strict=True):
        if resolved.count(target) > 1:
            raise UserError(f"{path} is given twice. Give each folder only once.")
        is_numbered_fold = is_validation_folder(target) and target.parent.name != "fold_all"
        is_part = is_numbered_fold and target.name == "validation" and not (target / RUN_FILE).exists()
        by_model.setdefault(target.parents[1] if is_part else path, []).append(path)
    groups = {}
    for folder, parts in by_model.items():
        if folder in parts and len(parts) > 1:
            raise UserError(f"{folder} is given beside its own validation folders. Give the one or the others.")
        if len(parts) > 1:
            groups[folder] = parts
        else:
            groups[parts[0]] = _validation_folders(parts[0]) or parts
    return groups


def _validation_folders(model: Path) -> list[Path]:
    """List the validation folders of a model's numbered folds, or else of fold_all. Other folders have none."""
    folds = [path for path in listing(model) if fold_name(path) and path.is_dir()]
    folds = [fold for fold in folds if fold.name != "fold_all"] or folds
    validated = [fold / "validation" for fold in folds if (fold / "validation").is_dir()]
    if missing := [fold.name for fold in folds if fold / "validation" not in validated]:
        remedy = "`nnUNetv2_train --val --npz` writes it"
        if not validated:
            raise UserError(
                f"{model} is a model with no fold_N/validation folder. {remedy}; or predict the training cases with "
                "`nnunet-unc predict --out-of-fold`."
            )
        logger.warning(
            "%s has no validation folder in %s, so those cases are left out. %s.", model, ", ".join(missing), remedy
        )
    return validated


def _open_stock(folder: Path, case_folders: Sequence[Path], described: Sequence[Path]) -> StockResult:
    """Plain masks may take the dataset.json of one of the folders `described`. Probabilities need their own."""
    homes = [folder]
    if is_validation_folder(case_folders[0]):
        homes.append(case_folders[0].resolve().parents[1])
    if not any(path.suffix == ".npz" for path in listing(case_folders[0])):
        homes += described
    home = next((home for home in homes if (home / "dataset.json").is_file()), None)
    if home is None:
        raise UserError(
            f"{folder} holds neither a run.json nor a dataset.json, so its labels are unknown. Name the output of "
            "`nnunet-unc predict` or `nnUNetv2_predict`, or copy the model's dataset.json and plans.json into it."
        )
    return StockResult(folder, case_folders, Dataset.read(home))
