"""Which model folders and folds the user means. This needs no torch, so that a wrong path is reported at once."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath, listing
from nnunet_unc.io.nnunet.folders import fold_name

logger = logging.getLogger(__name__)
_USUAL_FOLDS = 5


@dataclass(frozen=True)
class ModelFolder:
    """A folder with plans.json and fold_N, and the folds to use from it. None stands for the default folds."""

    path: Path
    folds: tuple[str, ...] | None

    def fold_folders(self) -> list[Path]:
        """Return the folders of the folds in rising order. By default, fold_all is used only if there is no other."""
        present = [name for path in listing(self.path) if (name := fold_name(path))]
        chosen = self.folds
        if chosen is None:
            chosen = tuple(name for name in present if name != "all") or tuple(present)
            if 1 < len(chosen) < _USUAL_FOLDS:
                logger.warning("%s has only the folds %s.", self.path, ", ".join(chosen))
        if not present or not chosen:
            raise UserError(f"{self.path} has no fold_N folder to use. Train the model, or check the path.")
        names = sorted(set(chosen), key=lambda name: (len(name), name))
        if missing := [name for name in names if name not in present]:
            raise UserError(
                f"{self.path} has no fold_{missing[0]}. Train it, or choose with -f from: {' '.join(present)}."
            )
        return [self.path / f"fold_{name}" for name in names]


def locate_models(paths: Sequence[StrPath], folds: Sequence[int | str] | None) -> list[ModelFolder]:
    """Find the model that each path stands for.

    Args:
        paths: Each is a model folder, the folder of one of its folds, or a folder up to two levels above a single
            model, as an unpacked download is.
        folds: The folds to use from each model, or None for the default.
    """
    if not paths:
        raise UserError("Give at least one model folder.")
    chosen = None if folds is None else tuple(map(str, folds))
    models: list[ModelFolder] = []
    for path in (Path(path).absolute() for path in paths):
        _require_folder(path)
        fold = fold_name(path)
        if fold is None or _has_folds(path):
            models.append(ModelFolder(_model_within(path), chosen))
        elif chosen is not None and fold not in chosen:
            raise UserError(f"{path} is none of the folds that -f names. Name the model's folder, {path.parent}.")
        elif models and models[-1].path == path.parent and (earlier := models[-1].folds) and fold not in earlier:
            models[-1] = ModelFolder(path.parent, (*earlier, fold))
        else:
            models.append(ModelFolder(path.parent, (fold,)))
    return models


def _require_folder(path: Path) -> None:
    if path.is_file() and path.suffix == ".zip":
        raise UserError(f"{path} is an archive. Unpack it, and name the folder that it makes.")
    if path.is_file() and path.suffix == ".pth":
        raise UserError(f"{path} is a checkpoint and no model folder. Pass -m {path.parent} -chk {path.name}.")
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Check the path.")


def _has_folds(folder: Path) -> bool:
    return any(map(fold_name, folder.glob("fold_*")))


def _model_within(folder: Path) -> Path:
    """Return `folder` or the one model below it: nnUNetv2_export_model_to_zip packs DATASET/MODEL/fold_N."""
    if _has_folds(folder):
        return folder
    plans_files = sorted([*folder.glob("*/plans.json"), *folder.glob("*/*/plans.json")])
    models = [path.parent for path in plans_files if _has_folds(path.parent)]
    if len(models) > 1:
        names = ", ".join(str(model.relative_to(folder)) for model in models)
        raise UserError(f"{folder} holds several models. Name one or more of them with -m: {names}.")
    if not models and any(folder.glob("*.pth")):
        raise UserError(f"{folder} has checkpoints but no fold_N folder. Move them into a subfolder fold_all.")
    return models[0] if models else folder
