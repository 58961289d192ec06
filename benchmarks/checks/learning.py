"""Whether each trainer learns, by the log of `nnUNetv2_train`."""

import math
import re
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

from measure import script

from checks.step import Finding, Outcome, Step, Table
from checks.workspace import CONFIGURATION, DATASET, Workspace, cores

TABLE = Table(
    "Trainers",
    f"Each ran `nnUNetv2_train` on the hippocampus's {CONFIGURATION} with a shortened schedule, and without "
    "`torch.compile`. It passes if its loss stays finite and falls from the first epoch to the last, and its best "
    "pseudo Dice reaches what is required. Trainings may share the device, so an epoch's time is no benchmark.",
    ("trainer", "epochs", "loss", "pseudo Dice", "best", "required", "validation Dice", "s an epoch", "result"),
)
_NUMBER = r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)"


@dataclass(frozen=True)
class LearningCurve:
    """The training loss, the mean pseudo Dice of the classes, and the seconds of each finished epoch."""

    losses: list[float]
    pseudo_dice: list[float]
    seconds: list[float]

    @classmethod
    def from_log(cls, log: str) -> "LearningCurve":
        epochs = re.findall(
            rf"train_loss ({_NUMBER}).*?Pseudo dice \[(.*?)\].*?Epoch time: ({_NUMBER})", log, re.DOTALL
        )
        return cls(
            losses=[float(loss) for loss, _, _ in epochs],
            pseudo_dice=[_mean_dice(classes) for _, classes, _ in epochs],
            seconds=[float(seconds) for _, _, seconds in epochs],
        )

    def problems(self, min_pseudo_dice: float) -> list[str]:
        """Return the criteria of learning that the curve misses."""
        if len(self.losses) < 2:
            return ["fewer than two epochs ended"]
        problems = []
        if not all(map(math.isfinite, self.losses)):
            problems.append("the loss is not finite")
        elif self.losses[-1] >= self.losses[0]:
            problems.append("the loss did not fall")
        if max(self.pseudo_dice) < min_pseudo_dice:
            problems.append(f"the pseudo Dice stayed below {min_pseudo_dice}")
        return problems


def _mean_dice(classes: str) -> float:
    """Return the mean of a list such as "np.float32(0.8), np.float32(nan)", in which nan counts as 0."""
    values = [float(number) for number in re.findall(rf"(?<![\w.]){_NUMBER}", classes)]
    return fmean(0 if math.isnan(value) else value for value in values)


def step(workspace: Workspace, trainer: str) -> Step:
    command = [script("nnUNetv2_train"), DATASET, trainer, 0, "-tr", f"nnUNetTrainer{trainer}"]
    command += ["-device", workspace.device]
    # On a GPU the augmentation sets the pace. On a CPU the network needs the cores.
    workers = min(12, math.ceil(cores() / workspace.jobs)) if workspace.device == "cuda" else 1
    environment = workspace.environment(nnUNet_n_proc_DA=workers, nnUNet_def_n_proc=1, OMP_NUM_THREADS=1)
    judge_log = partial(judge, trainer, workspace.scale.min_pseudo_dice)
    return Step(f"training {trainer}", command, 160, environment, TABLE, judge_log)


def judge(trainer: str, min_pseudo_dice: float, outcome: Outcome) -> Finding:
    curve = LearningCurve.from_log(outcome.printed)
    problems = curve.problems(min_pseudo_dice)
    if not curve.losses:
        return Finding(problems=problems)
    validation = re.search(rf"Mean Validation Dice: +({_NUMBER})", outcome.printed)
    row = (
        trainer,
        str(len(curve.losses)),
        f"{curve.losses[0]:.3f} to {curve.losses[-1]:.3f}",
        f"{curve.pseudo_dice[0]:.2f} to {curve.pseudo_dice[-1]:.2f}",
        f"{max(curve.pseudo_dice):.2f}",
        f"{min_pseudo_dice:.2f}",
        f"{float(validation[1]):.2f}" if validation else "not reached",
        f"{median(curve.seconds):.1f}",
        "FAILED" if problems else "learns",
    )
    return Finding([row], problems)
