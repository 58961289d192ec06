"""Whether the device gives stock nnU-Net's probabilities and masks, with the weights that the check has trained.

Stock computes in float16 on a GPU, and blends its tiles in float16 everywhere, which loses the corners of an image.
So the probabilities are compared with a reference: stock's predictor on the CPU in float32, with the tiles blended in
float64. The masks are compared with those of unchanged stock on the device.
"""

import itertools
import json
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from checks.step import Finding, Outcome, Step, Table, emit, python_call
from checks.workspace import Workspace, cores

TRAINERS = ("CheckpointSampling", "SmallLesion")
"""The models that are compared. The first has instance normalisation and the second batch normalisation."""
MAX_DIFFERENCE = {"fp32": 0.001, "fp16": 0.02, "bf16": 0.1}
MIN_DICE = 0.99
TABLE = Table(
    "Equality with stock nnU-Net",
    "Snapshots that this check trained predict test scans on all mirrors. The difference is the largest in any "
    "voxel's mean probability, from stock on the CPU in float32 with its tiles blended in float64. The Dice is that "
    f"of the worst class with the masks of unchanged stock on the device, and must reach {MIN_DICE}.",
    ("model", "precision", "network asked for", "network run", "difference", "tolerance", "Dice", "result"),
)


@dataclass(frozen=True)
class Comparison:
    """How one way to run the ensemble agrees with stock nnU-Net.

    Attributes:
        precision: The precision that was used.
        asked: "optimized" or "plain".
        network: The network that the ensemble chose, with its reason if that is not the one asked for.
        difference: The largest difference of a probability from the reference.
        dice: The Dice of the worst class with stock's masks.
    """

    precision: str
    asked: str
    network: str
    difference: float
    dice: float

    def problems(self) -> list[str]:
        """Return the criteria that are missed. NaN misses them."""
        name = f"{self.precision}, {self.asked}"
        problems = []
        if not self.difference <= MAX_DIFFERENCE[self.precision]:
            problems.append(f"{name}: the probabilities differ by {self.difference:.2g}")
        if not self.dice >= MIN_DICE:
            problems.append(f"{name}: the masks have a Dice of {self.dice:.4f}")
        return problems


def worst_dice(masks: np.ndarray, expected: np.ndarray) -> float:
    """Return the lowest Dice of a class in two label maps. It is NaN if both are empty, since that shows nothing."""
    scores = []
    for label in np.setdiff1d(np.union1d(masks, expected), 0):
        found = masks == label
        wanted = expected == label
        scores.append(2 * (found & wanted).sum() / (found.sum() + wanted.sum()))
    return float(min(scores, default=np.nan))


def step(workspace: Workspace, trainer: str) -> Step:
    threads = max(1, cores() // len(TRAINERS))
    environment = workspace.environment(OMP_NUM_THREADS=threads, nnUNet_def_n_proc=threads)
    command = python_call(compare, workspace, trainer)
    return Step(f"equality {trainer}", command, 45, environment, TABLE, partial(judge, trainer))


def judge(trainer: str, outcome: Outcome) -> Finding:
    rows = []
    problems = []
    for result in outcome.results():
        comparison = Comparison(**result)
        problems += comparison.problems()
        rows.append(
            (
                trainer,
                comparison.precision,
                comparison.asked,
                comparison.network,
                f"{comparison.difference:.1e}",
                f"{MAX_DIFFERENCE[comparison.precision]:g}",
                f"{comparison.dice:.4f}",
                "FAILED" if comparison.problems() else "equal",
            )
        )
    return Finding(rows, problems if rows else ["nothing was compared"])


def compare(workspace: Workspace, trainer: str) -> None:
    """Emit a `Comparison` for each precision and network. An error in one does not keep the others from running."""
    model = workspace.model(trainer)
    scans = workspace.test_scans(workspace.scale.compared_scans)
    pattern = _checkpoint_pattern(model)
    checkpoints = sorted(path.name for path in model.glob(f"fold_0/{pattern}"))
    reference = _reference_probabilities(model, checkpoints, scans)
    stock_masks = _stock_probabilities(model, checkpoints, scans, workspace.device).argmax(axis=0)
    errors = 0
    for precision, asked in itertools.product(("auto", "fp32"), ("optimized", "plain")):
        options = {"device": workspace.device, "precision": precision, "plain_network": asked == "plain"}
        # The members of a single checkpoint are its mirrors, which stock averages as logits.
        options |= {"checkpoint": pattern, "average": "logits" if len(checkpoints) == 1 else "probabilities"}
        try:
            emit(**asdict(_compare_one(model, scans, options, reference, stock_masks)))
        except Exception:
            traceback.print_exc()
            errors += 1
    if errors:
        raise SystemExit(1)


def _checkpoint_pattern(model: Path) -> str:
    """Return the glob of the snapshots or, if the training was cut short, the name of its best checkpoint."""
    for pattern in ("checkpoint_epoch_*.pth", "checkpoint_best.pth"):
        if any(model.glob(f"fold_0/{pattern}")):
            return pattern
    raise SystemExit("The training left no checkpoint.")


def _side_by_side(probabilities: Sequence[np.ndarray]) -> np.ndarray:
    """Join the (classes, z, y, x) of several scans into one array (classes, voxels)."""
    return np.concatenate([scan.reshape(len(scan), -1) for scan in probabilities], axis=1)


def _reference_probabilities(model: Path, checkpoints: Sequence[str], scans: Sequence[Path]) -> np.ndarray:
    """Return the checkpoints' mean (classes, voxels), by the reference of the tests."""
    from oracles import stock_probabilities  # `measure` has put tests/ on the path

    members = [
        _side_by_side([stock_probabilities(model, [scan], [0], checkpoint)[0] for scan in scans])
        for checkpoint in checkpoints
    ]
    return np.mean(members, axis=0)


def _stock_probabilities(model: Path, checkpoints: Sequence[str], scans: Sequence[Path], device: str) -> np.ndarray:
    """Return the checkpoints' mean (classes, voxels), by unchanged stock nnU-Net on the device."""
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    members = []
    for checkpoint in checkpoints:
        predictor = nnUNetPredictor(device=torch.device(device), allow_tqdm=False)
        predictor.initialize_from_trained_model_folder(str(model), [0], checkpoint)
        reader = predictor.plans_manager.image_reader_writer_class()
        predict = partial(predictor.predict_single_npy_array, save_or_return_probabilities=True)
        members.append(_side_by_side([predict(*reader.read_images([str(scan)]))[1] for scan in scans]))
    return np.mean(members, axis=0)


def _compare_one(
    model: Path, scans: Sequence[Path], options: dict[str, object], reference: np.ndarray, stock_masks: np.ndarray
) -> Comparison:
    import nnunet_unc

    values = json.loads((model / "dataset.json").read_text())["labels"]
    foreground = sorted(values, key=values.get)[1:]
    ensemble = nnunet_unc.Ensemble(model, tune_process=True, **options)  # tuned, as the command is
    predictions = [ensemble.predict_files(scan) for scan in scans]
    probabilities = _side_by_side([np.array([one.probability(name) for name in foreground]) for one in predictions])
    masks = np.concatenate([one.segmentation().ravel() for one in predictions])
    return Comparison(
        precision=ensemble.precision,
        asked="plain" if options["plain_network"] else "optimized",
        network=str(ensemble.network),
        difference=float(np.abs(probabilities - reference[1:]).max()),
        dice=worst_dice(masks, stock_masks),
    )
