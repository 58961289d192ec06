"""Learning rates, stopping and which epochs to keep.

All are functions of the settings and of `scores`, the validation Dice of each finished epoch. nnU-Net keeps those in
its checkpoints and gathers them over all ranks, so there is no state to lose in `--c`, and DDP ranks cannot disagree.
"""

from collections.abc import Sequence

from nnunet_unc.settings import TrainingSettings

_POLY_EXPONENT = 0.9
_MAX_HALVINGS = 100
_DECAYING_SHARE = 0.8  # of a cycle; the rate is then held


def learning_rate(settings: TrainingSettings, scores: Sequence[float], iteration: int) -> float:
    """Return the learning rate for an iteration, counted from 0, of the epoch that follows `scores`."""
    epoch = len(scores)
    epoch_in_cycle = epoch % settings.cycle_epochs
    if settings.schedule == "plateau":
        rate = max(settings.learning_rate / 2 ** _plateaus(settings, scores), settings.min_learning_rate)
    elif settings.schedule == "cyclic" and epoch > 0 and epoch_in_cycle == 0:
        rate = settings.restart_learning_rate
    else:
        passed = epoch_in_cycle / settings.cycle_epochs
        if settings.schedule == "cyclic":
            passed = min(passed, _DECAYING_SHARE)
        rate = settings.learning_rate * (1 - passed) ** _POLY_EXPONENT
    step = epoch * settings.iterations_per_epoch + iteration + 1
    return rate * step / settings.warmup_iterations if step < settings.warmup_iterations else rate


def _plateaus(settings: TrainingSettings, scores: Sequence[float]) -> int:
    """Count how often `plateau_patience` epochs passed without gain, after the warm-up and the first score above 0."""
    best = 0.0
    waited = 0
    count = 0
    for epoch, score in enumerate(scores):
        if score > best:
            best = score
            waited = 0
        elif best > 0 and epoch * settings.iterations_per_epoch >= settings.warmup_iterations:
            waited += 1
            if waited == settings.plateau_patience:
                waited = 0
                count = count + 1
    return min(count, _MAX_HALVINGS)


def best_epoch(scores: Sequence[float]) -> int:
    """Return after how many epochs the score was best. While no score is above 0, that is the latest epoch."""
    best = max((score for score in scores if score > 0), default=None)
    return len(scores) if best is None else list(scores).index(best) + 1


def should_stop(settings: TrainingSettings, scores: Sequence[float]) -> bool:
    """Return whether `early_stop_patience` epochs have passed since the best one."""
    patience = settings.early_stop_patience
    return patience is not None and len(scores) - best_epoch(scores) >= patience


def kept_epoch(settings: TrainingSettings, scores: Sequence[float]) -> int:
    """Return the epoch whose weights would be final if the training ended now."""
    return best_epoch(scores) if settings.keep == "best" else len(scores)


def snapshots_up_to(settings: TrainingSettings, end: int, count: int | None = None) -> set[int]:
    """Return the last `count` epochs of each cycle of a training of `end` epochs. By default, its snapshots."""
    count = settings.snapshots if count is None else count
    epochs: set[int] = set()
    for cycle_start in range(0, end, settings.cycle_epochs):
        cycle_end = min(cycle_start + settings.cycle_epochs, end)
        epochs.update(range(max(cycle_start, cycle_end - count) + 1, cycle_end + 1))
    return epochs


def epochs_to_hold(settings: TrainingSettings, scores: Sequence[float]) -> set[int]:
    """Return the finished epochs whose weights may still be needed, however the training goes on."""
    now = len(scores)
    if settings.keep == "last" and settings.early_stop_patience is None:
        return {epoch for epoch in snapshots_up_to(settings, settings.epochs) if epoch <= now}
    # The best epoch is held as a snapshot even where none are asked for: it becomes the final checkpoint.
    count = max(settings.snapshots, 1) if settings.keep == "best" else settings.snapshots
    return snapshots_up_to(settings, now) | snapshots_up_to(settings, kept_epoch(settings, scores), count)
