"""Each command gives the numbers of its revision, since a rerun keeps all cases that have that revision.

If one of these fails because the numbers were meant to change, raise the command's revision in `REVISIONS`. The test
then stores the new numbers, and fails once more to say so.
"""

import json
from pathlib import Path

import fakes
import numpy as np
import pytest

import nnunet_unc
from nnunet_unc.runtime.code_version import REVISIONS

STORED = Path(__file__).parents[1] / "stored"
IMAGES = STORED / "format2/images"


def summary(folder):
    """The mean of each image's voxels and of each table's columns, and the same weighted by position."""
    arrays = {path: fakes.load(path).ravel() for path in folder.rglob("*.nii.gz")}
    for path in folder.glob("*.csv"):
        arrays |= {path / name: column for name, column in fakes.table(path).select_dtypes("number").items()}
    numbers = {}
    for path, values in sorted(arrays.items()):
        values = np.nan_to_num(np.asarray(values, float), nan=-1)
        weighted = values * np.linspace(0, 1, len(values))
        numbers[path.relative_to(folder).as_posix()] = [float(f"{each.mean():.6g}") for each in (values, weighted)]
    return numbers


def predict(out):
    ensemble = nnunet_unc.Ensemble(STORED / "format2/model", precision="fp32", device="cpu", passes=4)
    nnunet_unc.predict(ensemble, IMAGES, out)


def combine(out):
    logits = np.array(
        [[3 * fakes.noise(seed=head) + fakes.noise(seed=9 * m + head) for head in range(3)] for m in (1, 2)]
    )
    heads = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    nnunet_unc.combine(fakes.make_members(out.parent, {"a": heads}, fakes.CLASSES), out)


def apply(out):
    nnunet_unc.apply(STORED / "format3/result", out, calibration=STORED / "format3/calibration.json")


def correct_bias(out):
    image = np.exp(np.linspace(-0.3, 0.3, 20)) * (500 + 5 * fakes.noise())
    fakes.save(out.parent / "images/a_0000.nii.gz", image, np.diag([4, 4, 4, 1]))
    nnunet_unc.correct_bias(out.parent / "images", out, levels=1, iterations=5)


def explain(out):
    with pytest.raises(nnunet_unc.UserError, match="The features are in"):  # three cases allow no regression
        nnunet_unc.explain(STORED / "format3/result", IMAGES, out, atlas="none")


@pytest.mark.parametrize("command", REVISIONS)
def test_the_numbers_are_those_of_the_revision(command, tmp_path):
    globals()[command.replace("-", "_")](tmp_path / "out")
    found = summary(tmp_path / "out")
    path = STORED / "revisions" / f"{command}.json"
    stored = json.loads(path.read_text()) if path.exists() else {"revision": 0}
    if stored["revision"] < REVISIONS[command]:
        rows = ",\n".join(f"  {json.dumps(name)}: {values}" for name, values in found.items())
        path.write_text(f'{{"revision": {REVISIONS[command]}, "numbers": {{\n{rows}\n}}}}\n')
        pytest.fail(f"The numbers of the new revision are now in {path}. Commit them.")
    assert stored["revision"] == REVISIONS[command] and found.keys() == stored["numbers"].keys() and found
    for name, values in found.items():
        assert values == pytest.approx(stored["numbers"][name], rel=1e-3, abs=1e-6), name
