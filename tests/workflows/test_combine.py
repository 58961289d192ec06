import subprocess
import sys

import fakes
import numpy as np
import pytest
from scipy.special import expit, softmax

import nnunet_unc
from nnunet_unc.uncertainty import workspace


@pytest.fixture
def members(tmp_path):
    return fakes.make_members(tmp_path, {"a": fakes.blobs(3), "b": fakes.blobs(3, seed=1)}, affine=fakes.oblique())


@pytest.mark.parametrize("average", ["probabilities", "logits"])
@pytest.mark.parametrize(
    ("reader", "labels"), [("SimpleITKIO", fakes.CLASSES), ("NibabelIOWithReorient", fakes.REGIONS)]
)
def test_combine_equals_predict(reader, labels, average, tmp_path):
    """The members are written by stock nnU-Net's own export."""
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    model = fakes.make_model(tmp_path / "model", fakes.plans_json(reader, (2, 0, 1)), fakes.dataset_json(labels))
    images = fakes.make_images(tmp_path / "in", "a", shape=(20, 20, 20), affine=fakes.oblique())
    fakes.reorient(images / "a_0000.nii.gz", [(2, -1), (0, 1), (1, -1)])
    for fold in (0, 1):
        stock = nnUNetPredictor(device=torch.device("cpu"), use_mirroring=False, allow_tqdm=False)
        stock.initialize_from_trained_model_folder(str(model), [fold])
        (tmp_path / f"m{fold}").mkdir()
        stock.predict_from_files_sequential(str(images), str(tmp_path / f"m{fold}"), save_probabilities=True)
    nnunet_unc.combine([tmp_path / "m0", tmp_path / "m1"], tmp_path / "combined", average=average)
    ensemble = nnunet_unc.Ensemble(model, mirror=False, precision="fp32", average=average)
    nnunet_unc.predict(ensemble, images, tmp_path / "predicted")
    assert fakes.contents(tmp_path / "combined").keys() == fakes.contents(tmp_path / "predicted").keys()
    for path in (tmp_path / "predicted").glob("[pvem]*/**/*.gz"):
        maps = np.array(
            [fakes.load(path), fakes.load(tmp_path / "combined" / path.relative_to(tmp_path / "predicted"))]
        )
        difference = np.subtract(*(expit(maps) if "mean_logit" in path.parts else maps))
        # Stock's float16 is wrong along the edges of so small an image. A stored logit is as coarse as a probability.
        assert (np.abs(difference) < 0.005).mean() > 0.97


def test_on_disk_and_in_another_axis_order(tmp_path, monkeypatch):
    stack = softmax(3 * np.array([[fakes.noise(seed=3 * m + c) for c in range(3)] for m in range(3)]), axis=1)
    members = fakes.make_members(tmp_path, {"a": stack}, fakes.CLASSES)
    nnunet_unc.combine(members, tmp_path / "plain")
    np.testing.assert_allclose(
        fakes.load(tmp_path / "plain/variance/tumour/a.nii.gz"), stack[:, 2].var(axis=0), atol=5e-4
    )
    np.testing.assert_array_equal(fakes.load(tmp_path / "plain/a.nii.gz"), stack.mean(axis=0).argmax(axis=0))
    fakes.reorient(members[1] / "a.nii.gz", [(2, 1), (1, -1), (0, 1)])
    np.savez(members[1] / "a.npz", probabilities=np.asfortranarray(stack[1].transpose(0, 3, 2, 1)[:, :, ::-1]))
    monkeypatch.setattr(workspace, "free_memory", lambda: 0)
    nnunet_unc.combine(members, tmp_path / "other")
    assert fakes.contents(tmp_path / "other", ["inputs"]) == fakes.contents(tmp_path / "plain", ["inputs"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: (m / "b.npz").unlink(), "m2 lacks the .npz of 1 case(s): b"),
        (lambda m: fakes.describe(m, dataset=fakes.dataset_json(fakes.CLASSES)), "m2 has the labels"),
        (lambda m: fakes.save(m / "b.nii.gz", fakes.load(m / "b.nii.gz")), "m2/b.nii.gz is not on the grid of"),
    ],
)
def test_members_that_differ_are_refused(change, message, members, cli, tmp_path):
    change(members[2])
    assert message in cli("combine", "-i", *members, "-o", tmp_path / "out", status=2).replace("\\", "/")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        (np.zeros((2, 3, 3, 3), np.float32), "call for floats of shape"),
        (np.full((2, 10, 24, 22), np.nan, np.float32), "no probabilities"),
        (np.full((2, 10, 24, 22), 7, np.float32), "no probabilities"),
        (np.full((2, 10, 24, 22), None), "holds object"),
    ],
)
def test_a_bad_npz_fails_only_its_case(heads, message, members, cli, tmp_path):
    np.savez(members[1] / "b.npz", probabilities=heads)
    assert message in cli("combine", "-i", *members, "-o", tmp_path / "out", status=1)
    assert fakes.table(tmp_path / "out" / "cases.csv")["case"].tolist() == ["a"]


def test_commands_after_prediction_import_no_torch(members, tmp_path):
    images = fakes.make_images(tmp_path / "in", shape=(10, 24, 22), affine=fakes.oblique())
    code = f"""
import sys, nnunet_unc as unc
unc.combine({[str(member) for member in members]}, "out")
unc.apply("out", "applied", threshold=0.3)
unc.write_report("applied", {str(members[0])!r}, "report")
unc.write_review("out", {str(images)!r}, "review")
unc.configure, unc.correct_bias
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
