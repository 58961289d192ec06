"""An ensemble that is loaded once and predicts many cases."""

import dataclasses
import threading
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_unc.errors import UserError
from nnunet_unc.inference.engine import Engine
from nnunet_unc.inference.members import Member, deal_passes, fast_passes, fingerprint, list_members, mirrors_as_members
from nnunet_unc.inference.preprocessing import PreparedCase, array_grid, array_scan
from nnunet_unc.io.files import StrPath, as_list, sha256
from nnunet_unc.io.images.bias import BiasCorrection
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.nnunet.readers import Scan
from nnunet_unc.models.building import has_foreign_trainer
from nnunet_unc.models.folders import locate_models
from nnunet_unc.models.model import Model
from nnunet_unc.models.orientation import Orientation, axis_code
from nnunet_unc.models.training_cases import FoldCases, cases_of_folds
from nnunet_unc.runtime.parallel import Progress, no_progress
from nnunet_unc.settings import DEFAULT_SAMPLES, EnsembleOptions
from nnunet_unc.uncertainty.prediction import Prediction


class Ensemble:
    """The members of one or more nnU-Net model folders, each with the same weight.

    A fold's members are its snapshots if it has any, else `checkpoint_final.pth`. Where that is only one checkpoint in
    all, its mirrors are the members. Threads may share an ensemble: they read and preprocess side by side, and take
    turns on the network.

    Args:
        models: One or more folders that hold plans.json and fold_N, as `model_folders` finds them. A fold's own
            folder stands for that fold, and an unpacked download for the one model in it.
        options: Which members to use, and how to run them.
        **keywords: Single fields of `EnsembleOptions`, which explains each: `folds`, `checkpoint`, `device`,
            `precision`, `step_size`, `mirror`, `average`, `passes`, `fast`, `samples`, `seed` and so on.

    Attributes:
        options: The options, with the keywords applied.
        members: The members, fold by fold.
        passes: The budget of forward passes a tile that `passes` or `fast` set, or None for the full computation.
        dataset: The labels, channels and reader of the first model. All models have the same labels.
        device: The device that was chosen.
        precision: The precision that was chosen: "fp32", "bf16" or "fp16".
        cascade: Whether each case needs the mask of a previous stage.
        fingerprint: A hash of the members, their grouping and their plans, wherever the files lie.
    """

    def __init__(
        self, models: StrPath | Sequence[StrPath], options: EnsembleOptions | None = None, **keywords: Any
    ) -> None:
        self.options = dataclasses.replace(options or EnsembleOptions(), **keywords)
        self._paths = [Path(path).absolute() for path in as_list(models)]
        self._engine = Engine(self.options)
        in_full = list_members(locate_models(self._paths, self.options.folds), self.options)
        self.passes = fast_passes(in_full) if self.options.fast else self.options.passes
        if self.passes:
            self.members = deal_passes(in_full, self.passes)
        else:
            self.members = mirrors_as_members(in_full) if len(in_full) == 1 else in_full
        self._models = list(dict.fromkeys(member.model for member in self.members))
        for model in self._models:
            self._engine.add_network(next(member for member in self.members if member.model is model))
            if self.options.reorient:
                model.orientation = model.training_orientation()
        self.dataset = self._models[0].dataset
        self.device = self._engine.device
        self.precision = self._engine.precision
        self.cascade = any(model.cascade for model in self._models)
        self.fingerprint = fingerprint(in_full)
        self._token = uuid.uuid4().hex
        self._engine_lock = threading.Lock()
        self._fold_cases_lock = threading.Lock()
        self._fold_cases: dict[tuple[Path | None, str | None], dict[Path, FoldCases]] = {}

    # What the ensemble is

    @property
    def settings(self) -> dict[str, Any]:
        """The options that a result folder records, as JSON data, less those that mean nothing for these models."""
        settings = self.options.recorded() | {"passes": self.passes}
        if any(member.sample is not None for member in self.members):
            settings["samples"] = self.options.samples or DEFAULT_SAMPLES
        else:
            del settings["samples"], settings["seed"]
        if not any(model.dataset.bias for model in self._models):
            del settings["bias_corrected"]
        if not (self.options.network_from_plans and any(map(has_foreign_trainer, self._models))):
            del settings["network_from_plans"]
        return settings

    @property
    def network(self) -> str | None:
        """Whether the "optimized" network runs or the "plain" one, and why. It is None until a case has decided it."""
        return self._engine.network_choice

    def was_trained_on(self, case: str, members: Sequence[Member], splits_file: StrPath | None = None) -> bool | None:
        """Return whether any of `members` was trained on the case of this name, or None if that is unknown.

        Our trainers list a fold's cases in its training_cases.json. Those of a fold without that file come from
        `splits_file`, else from the dataset's splits_final.json in nnUNet_preprocessed or nnUNet_raw, else from the
        model's validation folders.
        """
        path = Path(splits_file) if splits_file else None
        source = (path, sha256(path) if path and path.is_file() else None)  # so that an edited file is read again
        with self._fold_cases_lock:
            if source not in self._fold_cases:
                self._fold_cases[source] = cases_of_folds((member.checkpoint for member in self.members), path)
        answers = {self._fold_cases[source][member.fold_folder].was_trained_on(case) for member in members}
        if True in answers:
            return True
        return None if None in answers else False

    def input_orientation(self, grid: Grid) -> str | None:
        """Return the axis order that the scan on `grid` is brought to, or None if it is used as it is stored.

        The order is in nibabel's letters, such as "LPS". Where the models differ in it, there is one for each.
        """
        reorientations = [model.reorientation_of(grid) for model in self._models]
        if not any(reorientations):
            return None
        codes = [axis_code(grid, reorientation) if reorientation else "as stored" for reorientation in reorientations]
        return codes[0] if len(set(codes)) == 1 else ", ".join(codes)

    # Predicting

    def predict_files(self, files: StrPath | Sequence[StrPath], *, previous_stage: StrPath | None = None) -> Prediction:
        """Predict one case from its files.

        Args:
            files: One image for each channel, in the order of the channels.
            previous_stage: The file with the previous stage's mask, for a cascade.

        Returns:
            The prediction. Its maps are (z, y, x), in the order in which the first file stores its voxels.
        """
        paths = [Path(file) for file in as_list(files)]
        return self.run(self.prepare(paths, Path(previous_stage) if previous_stage else None))

    def predict_array(
        self, image: np.ndarray, spacing: Sequence[float], *, previous_stage: np.ndarray | None = None
    ) -> Prediction:
        """Predict an image in memory. It has no header, so it must be in the axis order of the training images.

        Args:
            image: The voxels (channels, z, y, x), as the model's reader would give them. A 2D image has z = 1.
            spacing: The distance between voxels along z, y and x, in the unit of the plans, usually millimetres.
            previous_stage: The previous stage's labels (z, y, x), for a cascade.

        Returns:
            The prediction. Its maps are (z, y, x), as `image` is.
        """
        grid = array_grid(image, spacing)
        self.check_previous_stage(given=previous_stage is not None)
        if previous_stage is not None:
            if previous_stage.shape != grid.shape:
                raise UserError(f"previous_stage has shape {previous_stage.shape}, but the image has {grid.shape}.")
            previous_stage = self.dataset.labels.validated(previous_stage, Path("previous_stage"))

        def read(model: Model) -> Scan:
            return array_scan(image, spacing, grid, self._bias_correction(model))

        return self.run(PreparedCase.of(self._models, read, previous_stage))

    def prepare(self, files: Sequence[Path], previous_stage: Path | None, *, check: bool = False) -> PreparedCase:
        """Read and preprocess a case, which is the first half of `predict_files`. `check` also checks its image."""
        self.check_previous_stage(given=previous_stage is not None)
        mask = None
        if previous_stage is not None:
            mask = self.dataset.read_mask(previous_stage, self.dataset.reader.format.grid(files[0]))

        def read(model: Model) -> Scan:
            return model.dataset.reader.read(files, self._bias_correction(model))

        return PreparedCase.of(self._models, read, mask, check=check)

    def check_previous_stage(self, *, given: bool) -> None:
        """Require the masks of a previous stage for a cascade, and refuse them for any other model."""
        if self.cascade and not given:
            raise UserError("A cascade needs its previous stage's masks. Pass them with -prev_stage_predictions.")
        if given and not self.cascade:
            raise UserError("This model is no cascade, so it takes no previous stage. Leave that option out.")

    def _bias_correction(self, model: Model) -> BiasCorrection | None:
        return None if self.options.bias_corrected else model.dataset.bias

    def run(
        self,
        case: PreparedCase,
        members: Sequence[Member] | None = None,
        *,
        scratch: Path | None = None,
        progress: Progress = no_progress,
    ) -> Prediction:
        """Run members on a prepared case, which is the second half of `predict_files`.

        Args:
            case: What `prepare` returned.
            members: Some of `self.members` or their mirrors, in their order. By default all are run.
            scratch: The folder for what does not fit into memory. By default it is the system's temporary folder.
            progress: It is called with the number of members that are done, and their total.
        """
        with self._engine_lock:
            return self._engine.predict(case, members or self.members, scratch, progress)

    # Copies on other devices and in other processes

    def on(self, device: str | torch.device) -> "Ensemble":
        """Load the same members again, on another device."""
        return dataclasses.replace(self._recipe(), options=dataclasses.replace(self.options, device=device)).load()

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the weights out of a pickle: the other process reads the model's files itself."""
        return _unpickle, (self._token, self._recipe())

    def _recipe(self) -> "_Recipe":
        return _Recipe(self._paths, self.options, self.fingerprint, [model.orientation for model in self._models])


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """All that is needed to load an ensemble again, also on a machine that lacks the training images."""

    paths: list[Path]
    options: EnsembleOptions
    fingerprint: str
    orientations: list[Orientation | None]

    def load(self) -> Ensemble:
        ensemble = Ensemble(self.paths, self.options)
        if ensemble.fingerprint != self.fingerprint:
            raise UserError("The model's files changed while they were in use. Wait for the training to end.")
        for model, orientation in zip(ensemble._models, self.orientations, strict=True):
            model.orientation = orientation
        return ensemble


_unpickled: weakref.WeakValueDictionary[str, Ensemble] = weakref.WeakValueDictionary()


def _unpickle(token: str, recipe: _Recipe) -> Ensemble:
    """Load an ensemble only once, however many jobs bring it to this process."""
    return _unpickled.get(token) or _unpickled.setdefault(token, recipe.load())
