"""Learning rates, stopping and which epochs to keep.

All are functions of the settings and of `scores`, the validation Dice of each finished epoch. nnU-Net keeps those in
its checkpoints and gathers them over all ranks, so there is no state to lose in `--c`, and DDP ranks cannot disagree.
"""

from collections.abc import Sequence

from nnunet_unc.settings import TrainingSettings

_POLY_EXPONENT = 0.9
_DECAYING_SHARE = 0.8  # of a cycle; the rate is then held


def learning_rate(settings: TrainingSettings, scores: Sequence[float], iteration: int) -> float:
    """The rate for an iteration of the epoch that follows `scores`."""
    epoch = len(scores)
    if settings.schedule == "plateau":
        rate = max(settings.learning_rate / 2 ** _plateaus(settings, scores), settings.min_learning_rate)
    elif settings.schedule == "cyclic" and epoch and not epoch % settings.cycle_epochs:
        rate = settings.restart_learning_rate
    else:
        passed = epoch % settings.cycle_epochs / settings.cycle_epochs
        passed = min(passed, _DECAYING_SHARE) if settings.schedule == "cyclic" else passed
        rate = settings.learning_rate * (1 - passed) ** _POLY_EXPONENT
    step = epoch * settings.iterations_per_epoch + iteration + 1
    return rate * step / settings.warmup_iterations if step < settings.warmup_iterations else rate


def _plateaus(settings: TrainingSettings, scores: Sequence[float]) -> int:
    """How often `plateau_patience` epochs passed without gain. Waiting starts after the warm-up and the first hit."""
    best, waited, count = 0.0, 0, 0
    for epoch, score in enumerate(scores):
        if score > best:
            best, waited = score, 0
        elif best and epoch * settings.iterations_per_epoch >= settings.warmup_iterations:
            waited += 1
            if waited == settings.plateau_patience:
                waited, count = 0, count + 1
    return min(count, 100)


def best_epoch(scores: Sequence[float]) -> int:
    """In epochs completed. Until the network finds anything, the latest."""
    best = max((score for score in scores if score > 0), default=None)
    return len(scores) if best is None else list(scores).index(best) + 1


def should_stop(settings: TrainingSettings, scores: Sequence[float]) -> bool:
    patience = settings.early_stop_patience
    return patience is not None and len(scores) - best_epoch(scores) >= patience


def kept_epoch(settings: TrainingSettings, scores: Sequence[float]) -> int:
    """The epoch whose weights would be final if the training ended now."""
    return best_epoch(scores) if settings.keep == "best" else len(scores)


def snapshots_up_to(settings: TrainingSettings, end: int, count: int | None = None) -> set[int]:
    """The last `count` epochs of each cycle of a training that ends after `end`; by default, its snapshots."""
    count = settings.snapshots if count is None else count
    cycles = (
        range(start + 1, min(start + settings.cycle_epochs, end) + 1) for start in range(0, end, settings.cycle_epochs)
    )
    return {epoch for cycle in cycles for epoch in cycle[len(cycle) - min(count, len(cycle)) :]}


def epochs_to_hold(settings: TrainingSettings, scores: Sequence[float]) -> set[int]:
    """The finished epochs whose weights may still be needed, however the training goes on."""
    now = len(scores)
    if settings.keep == "last" and settings.early_stop_patience is None:
        return {epoch for epoch in snapshots_up_to(settings, settings.epochs) if epoch <= now}
    count = max(settings.snapshots, settings.keep == "best")
    return snapshots_up_to(settings, now, settings.snapshots) | snapshots_up_to(
        settings, kept_epoch(settings, scores), count
    )
