"""Members that are stock output folders."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.io.grid import Grid, Reorientation, alignment
from nnunet_unc.results.folder import StockFolder
from nnunet_unc.uncertainty.prediction import Average, Prediction
from nnunet_unc.uncertainty.storage import Workspace


def open_members(folders: Sequence[Path]) -> list[StockFolder]:
    """Refuses members whose cases or labels differ."""
    resolved = [folder.resolve() for folder in folders]
    for folder, path in zip(folders, resolved, strict=True):
        if resolved.count(path) > 1:
            raise UserError(f"{folder} is given twice, which would double its weight. Give each member once.")
    if not folders:
        raise UserError("Give at least one folder.")
    members = [StockFolder(folder) for folder in folders]
    cases = {case for member in members for case in [*member.cases(), *member.unfinished()]}
    for member in members:
        members[0].dataset.require_same_labels(member.dataset, members[0].folder, member.folder)
        if missing := sorted(cases - set(member.cases())):
            raise UserError(
                f"{member.folder} lacks the .npz of {len(missing)} case(s): {', '.join(missing[:10])}. "
                "Predict the same cases with every member, with --save_probabilities."
            )
    return members


def common_grid(grids: Sequence[Grid]) -> Grid:
    """The first member's grid, which the others must share up to axis order."""
    first, *others = grids
    for grid in others:
        alignment(grid, first)
    return first


def combine_case(
    members: Sequence[StockFolder], case: str, grid: Grid, average: Average, scratch: Path | None
) -> Prediction:
    labels, workspace = members[0].dataset.labels, Workspace(scratch)
    prediction = Prediction(labels, Reorientation(grid.shape), workspace, average)
    for member in members:
        prediction.add_member(workspace.regroup(member.heads(case, grid), (labels.heads, *grid.shape)), logits=False)
    return prediction.finish()
