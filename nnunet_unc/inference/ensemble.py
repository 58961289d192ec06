"""An ensemble that is loaded once and predicts many cases."""

import dataclasses
import functools
import itertools
import logging
import math
import threading
import uuid
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from nnunet_unc.errors import UserError
from nnunet_unc.inference import device as devices
from nnunet_unc.inference import shortcut
from nnunet_unc.inference.anchors import Stretch, passes, saving_sizes, stretches
from nnunet_unc.inference.members import Member, find_checkpoints
from nnunet_unc.inference.optimization import AUTOTUNING, REUSING_MEMORY
from nnunet_unc.inference.resampling import reframe, resample
from nnunet_unc.inference.runner import Runner
from nnunet_unc.inference.sliding_window import SlidingWindowPredictor
from nnunet_unc.inference.tiles import Mirror, mirror_combinations
from nnunet_unc.inference.training_cases import FoldCases, cases_of_folds
from nnunet_unc.io.bias import BiasCorrection
from nnunet_unc.io.files import StrPath, as_list, digest, sha256
from nnunet_unc.io.grid import Grid, Reorientation, check_size
from nnunet_unc.io.readers import Scan
from nnunet_unc.models.model import Model, Preprocessed
from nnunet_unc.parallel import Progress, no_progress
from nnunet_unc.uncertainty.prediction import Average, Prediction

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
Check = dict[str, Any]
"""What the check of `fast` found for one model, as run.json holds it. Members are given by their numbers."""
DEFAULT_SAMPLES = 10
MAX_SAMPLES = 1000
_SLAB_VALUES = {"cpu": 2**20, "cuda": 2**25, "mps": 2**24}


@dataclass(frozen=True)
class PreparedCase:
    """A case, preprocessed once for each kind of preprocessing among the models."""

    inputs: dict[str, Preprocessed]
    scan: Scan
    """As the first model reads it, without the voxels."""


class Ensemble:
    """The members of one or more nnU-Net model folders, each with the same weight.

    A fold's members are its snapshots if it has any, else `checkpoint_final.pth`.

    Args:
        models: folders that hold plans.json and fold_N; see `model_folders`.
        folds: by default, all numbered folds that are there.
        checkpoint: a file name or glob that chooses each fold's members instead.
        device: "cuda", "cuda:N", "mps" or "cpu"; by default the best there is.
        precision: "auto", "fp32", "bf16" or "fp16".
        step_size: the distance between tiles, as a share of the patch.
        mirror: average each tile over the mirrors that the model was trained with.
        average: "logits" takes the probability and the mask from the mean logits, as stock nnU-Net does.
        fast: run each snapshot on one mirror only, and take the other mirrors from its fold's mean weights. That is
            checked against the full computation on the first case. Folds where it does not hold get more mirrors.
        samples: dropout samples for each checkpoint; by default 10 for our dropout trainers. 0 turns dropout off.
        seed: the same seed draws the same samples on the same kind of device.
        on_device: False keeps everything but the network in main memory.
        trust: packages besides torch.nn and dynamic_network_architectures whose network classes the plans may name.
        bias_corrected: the inputs have had N4 already. Otherwise a model that was trained on the output of
            `correct_bias` corrects each input whose header does not say that it was.
    """

    def __init__(
        self,
        models: StrPath | Sequence[StrPath],
        *,
        folds: Sequence[int | str] | None = None,
        checkpoint: str | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        step_size: float = 0.5,
        mirror: bool = True,
        average: Average = "probabilities",
        fast: bool = False,
        samples: int | None = None,
        seed: int = 0,
        on_device: bool = True,
        trust: Collection[str] = (),
        bias_corrected: bool = False,
    ) -> None:
        if not 0.01 <= step_size <= 1:
            raise UserError(f"The step size must be between 0.01 and 1, not {step_size}.")
        if samples is not None and not 0 <= samples <= MAX_SAMPLES:
            raise UserError(f"--samples must be from 0 to {MAX_SAMPLES}, not {samples}.")
        folders = [Path(folder).absolute() for folder in as_list(models)]
        self._again = functools.partial(
            Ensemble,
            folders,
            folds=folds,
            checkpoint=checkpoint,
            device=device,
            precision=precision,
            step_size=step_size,
            mirror=mirror,
            average=average,
            fast=fast,
            samples=samples,
            seed=seed,
            on_device=on_device,
            trust=trust,
            bias_corrected=bias_corrected,
        )
        self._token = uuid.uuid4().hex
        self._lock = threading.RLock()
        self._fold_cases: dict[str | None, dict[Path, FoldCases]] = {}
        self._samples, self._seed, self.fast = samples, seed, fast
        self._checks: dict[tuple[Member, ...], list[Check]] = {}
        self.device = devices.choose_device(device)
        self.precision = devices.choose_precision(precision, self.device)
        self._step_size, self._mirror, self._average = step_size, mirror, average
        self._load = devices.MemoryPlan(moments=on_device, volumes=on_device)
        self.settings: dict[str, Any] = {
            "step_size": step_size,
            "mirror": mirror,
            "average": average,
            "precision": precision,
            "fast": fast,
        }
        self.members: list[Member] = []
        self._models: dict[Member, Model] = {}
        self._runners: dict[str, Runner] = {}
        for folder in folders:
            self._add_model(folder, [folds] if isinstance(folds, str) else folds, checkpoint, trust)
        if not self.members:
            raise UserError("Give at least one model folder.")
        if any(member.sample is not None for member in self.members):
            self.settings |= {"samples": samples or DEFAULT_SAMPLES, "seed": seed}
        self._bias_corrected = bias_corrected
        if any(model.dataset.bias for model in self._models.values()):
            self.settings["bias_corrected"] = bias_corrected
        self.cascade = any(model.cascade for model in self._models.values())

    def on(self, device: str | torch.device) -> "Ensemble":
        """The same members, loaded again on a device."""
        return _loaded_again(functools.partial(self._again, device=device), self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process reads the model's files itself."""
        return _unpickled, (self._token, self._again, self.fingerprint)

    def _add_model(
        self, folder: Path, folds: Sequence[int | str] | None, pattern: str | None, trust: Collection[str]
    ) -> None:
        checkpoints = find_checkpoints(folder, folds, pattern)
        first = checkpoints[0]
        model = Model(folder, first, trust)
        if self.members:
            self._require_compatible(model)
        else:
            self.dataset, self._first_folder = model.dataset, folder
        if model.network_key not in self._runners:
            self._runners[model.network_key] = Runner(
                model, self.device, devices.PRECISIONS[self.precision], self._seed
            )
        runner = self._runners[model.network_key]
        runner.use(Member(first), keep=False)  # weights that do not fit fail now
        if self._samples and not runner.has_dropout:
            raise UserError(
                f"{folder} has no dropout, so its samples would all be the same. "
                "Leave --samples out, or train with nnUNetTrainerDropout."
            )
        samples = DEFAULT_SAMPLES if self._samples is None and model.dropout else self._samples
        earlier = {member.checkpoint.path.resolve() for member in self.members}
        for checkpoint in checkpoints:
            model.require_fit(checkpoint)
            if checkpoint.path.resolve() in earlier:
                raise UserError(f"{checkpoint.path} is given twice, which would double its weight. Give it once.")
            for sample in range(samples) if samples else [None]:
                self.members.append(Member(checkpoint, sample))
                self._models[self.members[-1]] = model

    def _require_compatible(self, model: Model) -> None:
        self.dataset.require_same_labels(model.dataset, self._first_folder, model.folder)
        mine, theirs = self.dataset.channels, model.dataset.channels
        if len(mine) != len(theirs) or (mine != theirs and sorted(mine) == sorted(theirs)):
            raise UserError(
                f"{model.folder} takes the channels {list(theirs)}, but {self._first_folder} takes {list(mine)}. "
                "Predict with each on its own inputs, then use `nnunet-unc combine`."
            )

    @property
    def fingerprint(self) -> str:
        """A hash of the members, their grouping and their plans, wherever the files lie."""
        runs = list(dict.fromkeys(member.fold_folder for member in self.members))
        return digest(
            [
                (
                    member.checkpoint.sha256,
                    member.sample,
                    runs.index(member.fold_folder),
                    model.preprocessing_key,
                    model.network_key,
                )
                for member, model in self._models.items()
            ]
        )

    def was_trained_on(self, case: str, members: Sequence[Member], splits_file: StrPath | None = None) -> bool | None:
        """Return whether any of `members` was trained on the case of this name, or None if that is unknown."""
        path = Path(splits_file) if splits_file else None
        version = sha256(path) if path else None
        if version not in self._fold_cases:
            self._fold_cases[version] = cases_of_folds((member.checkpoint for member in self.members), path)
        answers = {self._fold_cases[version][member.fold_folder].was_trained_on(case) for member in members}
        if True in answers:
            return True
        return None if None in answers else False

    def predict_files(self, files: StrPath | Sequence[StrPath], *, previous_stage: StrPath | None = None) -> Prediction:
        """Predict one case from its files, in channel order. Maps are (z, y, x) as the first file stores its voxels."""
        paths = [Path(file) for file in as_list(files)]
        return self.run(self.prepare(paths, Path(previous_stage) if previous_stage else None))

    def predict_array(
        self, image: np.ndarray, spacing: Sequence[float], *, previous_stage: np.ndarray | None = None
    ) -> Prediction:
        """Predict an image (channels, z, y, x) with `spacing` (z, y, x), both as the model's reader would give them."""
        if image.ndim != 4 or len(spacing) != 3 or not all(0 < step < np.inf for step in spacing):
            raise UserError(
                f"The image must be (channels, z, y, x) with three positive spacings, not {image.shape} with "
                f"{tuple(spacing)}. A 2D image is (channels, 1, y, x)."
            )
        check_size(image.shape[1:], "The image")
        if not np.isfinite(image).all():
            raise UserError("The image holds NaN or infinite values. Replace them, usually by 0.")
        grid = Grid(image.shape[1:], np.eye(4), False, Path("the image"))
        if previous_stage is not None:
            if previous_stage.shape != grid.shape:
                raise UserError(f"previous_stage has shape {previous_stage.shape}, but the image has {grid.shape}.")
            previous_stage = self.dataset.labels.validated(previous_stage, Path("previous_stage"))

        def scan(model: Model) -> Scan:
            channels = image
            if bias := self._due_correction(model):
                channels = np.stack(
                    [
                        bias.apply(c, np.array(spacing), grid.path) if n in bias.channels else c
                        for n, c in enumerate(image)
                    ]
                )
            return Scan(channels, {"spacing": list(spacing)}, grid, Reorientation(grid.shape))

        return self.run(self._prepare(scan, previous_stage))

    def _due_correction(self, model: Model) -> BiasCorrection | None:
        return None if self._bias_corrected else model.dataset.bias

    def prepare(self, files: Sequence[Path], previous_stage: Path | None) -> PreparedCase:
        """Read and preprocess a case. Other threads may call this while `run` works."""
        mask = None
        if previous_stage is not None:
            image_format = self.dataset.reader.format
            mask = image_format.read(previous_stage, image_format.grid(files[0]))
            mask = self.dataset.labels.validated(mask, previous_stage)
        return self._prepare(lambda model: model.dataset.reader.read(files, self._due_correction(model)), mask)

    def check_previous_stage(self, *, given: bool) -> None:
        if self.cascade and not given:
            raise UserError("A cascade needs its previous stage's masks. Pass them with -prev_stage_predictions.")
        if given and not self.cascade:
            raise UserError("This model is no cascade, so it takes no previous stage. Leave that option out.")

    def _prepare(self, read: Callable[[Model], Scan], previous_stage: np.ndarray | None) -> PreparedCase:
        self.check_previous_stage(given=previous_stage is not None)
        inputs, scans = {}, []
        for model in self._models.values():
            if model.preprocessing_key not in inputs:
                scan = read(model)
                inputs[model.preprocessing_key] = model.preprocess(scan, previous_stage)
                scans.append(dataclasses.replace(scan, channels=np.empty(0)))
        return PreparedCase(inputs, scans[0])

    def run(
        self,
        case: PreparedCase,
        members: Sequence[Member] | None = None,
        *,
        checks: Sequence[Check] | None = None,
        scratch: Path | None = None,
        progress: Progress = no_progress,
    ) -> Prediction:
        """Run the members. `checks` is what `check_shortcut` gave for them."""
        chosen = tuple(members or self.members)
        if self.fast and checks is None:
            checks = self._checks.get(chosen) or self.check_shortcut([case], chosen)
            if all(check["one_mirror"]["dice"] is not None for check in checks):  # or the next case is checked
                self._checks[chosen] = checks
        anchored = {
            tuple(self.members[n] for n in group): size
            for check in checks or ()
            for group, size in zip(check["anchored"], check["mirrors"], strict=True)
        }
        return self._retry_on_oom(lambda load: self._run(case, chosen, anchored, load, scratch, progress))

    def _retry_on_oom(self, work: Callable[[devices.MemoryPlan], Result]) -> Result:
        """If the device runs out of memory, start the work again with less on it."""
        load = self._load
        while True:
            try:
                with self._lock, torch.inference_mode(), REUSING_MEMORY if self.device.type == "cpu" else AUTOTUNING:
                    return work(load)
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                if (lighter := load.lighter()) is None:
                    raise UserError(
                        f"Even one tile does not fit on {self.device}. Free it, or use -device cpu."
                    ) from None
            logger.warning("%s ran out of memory. Starting the case again with less on the device.", self.device)
            load = lighter
            self._load = dataclasses.replace(self._load, batch_share=max(load.batch_share, 0.25))
            for runner in self._runners.values() if not load.keep_weights else ():
                runner.drop_weights()
            if self.device.type != "cpu":
                getattr(torch, self.device.type).empty_cache()

    def _workspace(self, load: devices.MemoryPlan, scratch: Path | None) -> devices.TorchWorkspace:
        home = self.device if load.volumes else devices.HOST
        room = devices.free_bytes(home) // 3 if load.moments else 0
        return devices.TorchWorkspace(scratch, _SLAB_VALUES[home.type], home, room)

    def _by_model(self, members: Sequence[Member]) -> list[tuple[Model, dict[Stretch, list[Mirror]]]]:
        """Stretches with their mirrors, for each series of members that share their network and their input."""

        def kind(member: Member) -> tuple[str, str]:
            return self._models[member].preprocessing_key, self._models[member].network_key

        def mirrors(stretch: Stretch) -> list[Mirror]:
            return mirror_combinations(stretch[0].checkpoint.mirror_axes if self._mirror else ())

        series = (list(own) for _, own in itertools.groupby(members, kind))
        return [(self._models[own[0]], {s: mirrors(s) for s in stretches(own)}) for own in series]

    def _run(
        self,
        case: PreparedCase,
        members: Sequence[Member],
        anchored: Mapping[Stretch, int],
        load: devices.MemoryPlan,
        scratch: Path | None,
        progress: Progress,
    ) -> Prediction:
        workspace, labels, work = self._workspace(load, scratch), self.dataset.labels, self._by_model(members)
        frame = next(iter(case.inputs.values())).frame
        prediction = Prediction(labels, frame, workspace, self._average, [member.fold_folder for member in members])
        total = sum(passes(len(s), len(m), anchored.get(s, len(m))) for _, groups in work for s, m in groups.items())
        done = 0.0

        def advance(more: float) -> None:
            nonlocal done
            progress((done := done + more) / total * len(members), len(members))

        for model, groups in work:
            source = case.inputs[model.preprocessing_key]
            sweep = SlidingWindowPredictor(
                self._runners[model.network_key], source.data, self._step_size, workspace, load, advance
            )
            rows = workspace.rows_per_slab((labels.heads, *source.frame.shape))
            for stretch, mirrors in groups.items():
                for logits in sweep.members(stretch, mirrors, anchored.get(stretch, len(mirrors))):
                    slabs = resample(logits, model, source, rows)
                    if source.frame != frame:
                        slabs = reframe(slabs, source.frame, frame, labels.heads, workspace)
                    prediction.add_member(slabs, logits=True)
        return prediction.finish()

    def check_shortcut(self, cases: Sequence[PreparedCase], members: Sequence[Member]) -> list[Check]:
        """Find the groups of members for which `fast` holds, on the most uncertain tiles of these cases."""
        labels, numbers, checks = self.dataset.labels, {member: n for n, member in enumerate(self.members)}, []

        def check(
            model: Model, groups: dict[Stretch, list[Mirror]], chosen: list[Stretch], load: devices.MemoryPlan
        ) -> Check:
            sweep = functools.partial(
                SlidingWindowPredictor,
                self._runners[model.network_key],
                step_size=1,
                workspace=self._workspace(load, None),
                load=load,
            )
            images = (case.inputs[model.preprocessing_key].data for case in cases)
            tiles = (tile for image in images for tile in sweep(image).tiles(chosen[-1][-1]))
            mosaic = shortcut.most_uncertain(tiles, model.patch, labels)
            kept, agreement = shortcut.check(sweep(mosaic), groups, labels)
            return {
                "anchored": [[numbers[member] for member in stretch] for stretch in groups if stretch in kept],
                "mirrors": [kept[stretch] for stretch in groups if stretch in kept],
                "in_full": [[numbers[member] for member in stretch] for stretch in groups if stretch not in kept],
                "tiles": mosaic[0].numel() // math.prod(model.patch),
                **agreement,
            }

        for model, groups in self._by_model(members):
            if chosen := [stretch for stretch, mirrors in groups.items() if saving_sizes(len(stretch), len(mirrors))]:
                checks.append(self._retry_on_oom(functools.partial(check, model, groups, chosen)))
        return checks


def _loaded_again(load: Callable[[], Ensemble], fingerprint: str) -> Ensemble:
    if (ensemble := load()).fingerprint != fingerprint:
        raise UserError("The model's files changed while they were in use. Wait for the training to end.")
    return ensemble


_copies: weakref.WeakValueDictionary[str, Ensemble] = weakref.WeakValueDictionary()


def _unpickled(token: str, load: Callable[[], Ensemble], fingerprint: str) -> Ensemble:
    """A worker that is sent one ensemble in several jobs loads it once."""
    return _copies.get(token) or _copies.setdefault(token, _loaded_again(load, fingerprint))
