"""Keeping a fold's folder to one run's checkpoints."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import read_json
from nnunet_unc.io.nnunet import resolve_configuration
from nnunet_unc.settings import FINAL, TrainingSettings, snapshots_in


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """nnUNetv2_train would bury the message under a traceback."""
    try:
        yield
    except UserError as error:
        raise SystemExit(f"nnunet-unc: {error}") from None


def keep_snapshots(fold: Path, epochs: set[int]) -> None:
    """Delete this run's other snapshots, and what a killed run left half written."""
    unwanted = [path for epoch, path in snapshots_in(fold).items() if epoch not in epochs]
    for path in [*unwanted, *fold.glob(".*.partial")]:
        path.unlink()


def set_aside(fold: Path) -> Path | None:
    """Move an earlier run's checkpoints to a subfolder: neither mixed with new ones nor lost to a forgotten --c."""
    if not (earlier := sorted(fold.glob("checkpoint_*.pth"), key=lambda path: path.name != FINAL)):
        return None
    aside = next(path for number in itertools.count(1) if not (path := fold / f"earlier_run_{number}").exists())
    aside.mkdir()
    for path in earlier:
        path.rename(aside / path.name)
    return aside


def require_same_settings(fold: Path, saved: TrainingSettings, wanted: TrainingSettings) -> None:
    if changed := [
        f"{key}={old} (now {new})" for (key, old), (_, new) in zip(saved, wanted, strict=True) if old != new
    ]:
        raise UserError(
            f"{fold} was trained with {', '.join(changed)}. Restore that to continue, or start without --c."
        )


def require_same_network(fold: Path, name: str, configuration: Mapping[str, Any]) -> None:
    """All folds share one plans.json, which each training writes anew."""
    saved_plans = fold.parent / "plans.json"
    others = [path.parent for path in fold.parent.glob("fold_*/checkpoint_*.pth") if path.parent != fold]
    if others and saved_plans.is_file():
        saved = resolve_configuration(read_json(saved_plans), name, saved_plans)
        for key in ("patch_size", "architecture"):
            if key in saved and saved[key] != configuration[key]:
                raise UserError(
                    f"{others[0]} was trained with another {key}, and the folds share {saved_plans}. "
                    "Give the new settings a configuration of their own with `nnunet-unc configure --name`."
                )
