"""Moments, and the probabilities that other tools get wrong."""

import errno
import gc
import io
import sys

import fakes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import entr, expit, softmax

import nnunet_unc
from nnunet_unc import UserError, ensemble_moments
from nnunet_unc.uncertainty import sparse_members as members
from nnunet_unc.uncertainty import workspace

IMAGE = 100 + 20 * fakes.noise()[None]


def constant_model(folder, logits, labels=fakes.LESION, **options):
    model = fakes.make_model(folder, fakes.plans_json(**options), fakes.dataset_json(labels), folds=range(len(logits)))
    for fold, values in enumerate(logits):
        fakes.set_logits(model / f"fold_{fold}" / "checkpoint_final.pth", values)
    return model


def predict(model, image=IMAGE, **options):
    return nnunet_unc.Ensemble(model, **{"precision": "fp32", "device": "cpu", **options}).predict_array(
        image, (1, 1, 1)
    )


@given(st.integers(2, 9), st.integers(2, 5), st.floats(0.01, 30), st.integers(0, 999))
def test_moments_equal_numpy(count, classes, scale, seed):
    stack = softmax(np.random.default_rng(seed).normal(0, scale, (count, classes, 3, 4)), axis=1)
    moments = ensemble_moments(iter(stack))
    np.testing.assert_allclose(moments.mean, stack.mean(axis=0), atol=3e-7)
    np.testing.assert_allclose(moments.variance, stack.var(axis=0), atol=3e-7)
    np.testing.assert_allclose(moments.entropy, entr(stack.mean(axis=0)).sum(axis=0), atol=5e-6)
    information = entr(stack.mean(axis=0)).sum(axis=0) - entr(stack).sum(axis=1).mean(axis=0)
    np.testing.assert_allclose(moments.mutual_information, information, atol=5e-6)
    assert moments.variance.min() >= 0 <= moments.mutual_information.min()


def test_variance_of_members_that_agree_near_one():
    stack = (1 - 1e-4 * np.random.default_rng(0).random((50, 1000))).astype(np.float32)
    np.testing.assert_allclose(
        ensemble_moments(stack, regions=True).variance, stack.astype(float).var(axis=0), rtol=5e-3
    )


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        ([np.full((2, 3), 0.5)], "at least two"),
        ([np.full((2, 3), 0.5), np.full((2, 4), 0.5)], "Member 1 has shape"),
        ([np.full((2, 3), 0.5), np.full((2, 3), np.nan)], "Member 1"),
        ([np.full((2, 3), 4.0)] * 2, "not logits"),
        ([np.full((2, 3), 0.1)] * 2, "regions=True"),
    ],
)
def test_moments_refuse(stack, message):
    with pytest.raises(UserError, match=message):
        ensemble_moments(stack)


def test_probabilities_are_averaged_not_logits(tmp_path):
    model = constant_model(tmp_path, [[0.0, difference] for difference in (10, -2, -2, -2, -2)])
    ours, as_stock = predict(model), predict(model, average="logits")
    np.testing.assert_allclose(ours.probability(), 0.29535, atol=1e-4)
    np.testing.assert_allclose(as_stock.probability(), 0.59869, atol=1e-4)
    assert not ours.segmentation().any()
    assert as_stock.segmentation().all()


def test_corners_of_large_tiles(tmp_path):
    model = constant_model(tmp_path, [[0.0, 0.3]], patch=(128, 128, 128))
    image = np.random.default_rng(0).random((1, 128, 128, 140), np.float32) + 1
    np.testing.assert_allclose(predict(model, image, mirror=False).probability(), expit(0.3), atol=1e-6)


@pytest.mark.parametrize("average", ["probabilities", "logits"])
@pytest.mark.parametrize("labels", [fakes.CLASSES, fakes.REGIONS])
def test_huge_logits(labels, average, tmp_path):
    prediction = predict(constant_model(tmp_path, [[-1e4, 1e4, -1e4], [1e4, -1e4, -1e4]], labels), average=average)
    name = next(name for name in labels if name != "background")
    np.testing.assert_allclose(prediction.variance(name), 0.25)
    np.testing.assert_allclose(prediction.mutual_information(name), np.log(2), rtol=1e-6)
    assert np.isfinite(prediction.probability(name)).all()


def test_a_member_that_gives_nan_is_named(tmp_path):
    with pytest.raises(UserError, match=r"fold_1.checkpoint_final.pth gives NaN"):
        predict(constant_model(tmp_path, [[0.0, 1.0], [0.0, np.nan]]))


def test_two_identical_region_models_equal_one(tmp_path):
    logits = [[2.0, float(np.log(1 / 9)), -5.0]]
    both = predict([constant_model(tmp_path / name, logits, fakes.REGIONS) for name in "ab"])
    np.testing.assert_allclose(both.probability("core"), 0.1, atol=1e-6)
    assert (both.segmentation() == 1).all()
    assert not both.variance("core").any()


def test_one_member_gives_no_map_of_zeros(tmp_path, cli):
    model, images = fakes.make_model(tmp_path / "model", folds=[0]), fakes.make_images(tmp_path / "in")
    assert "one member there is no variance" in cli(
        "predict", "-m", model, "-i", images, "-o", tmp_path / "out", "--disable_tta"
    )
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*") if path.is_dir()) == [
        *("candidates", "entropy", "lesions", "members", "probability")
    ]
    assert fakes.table(tmp_path / "out" / "lesions.csv")[["lsu", "mean_variance"]].isna().all(axis=None)
    with pytest.raises(UserError, match="One member has no variance"):
        predict(model, mirror=False).variance()
    assert "has no dropout" in cli("predict", "-m", model, "-i", images, "-o", tmp_path / "x", "--samples", 5, status=2)


def test_between_fold_share(tmp_path):
    model = fakes.make_model(tmp_path / "model", folds=(0, 1, 2), snapshots=3)
    (model / "fold_1" / "checkpoint_epoch_0002.pth").unlink()  # unequal folds weigh differently
    folds = [
        np.array(
            [
                predict(model, folds=[fold], checkpoint=path.name).probability()
                for path in sorted(model.glob(f"fold_{fold}/*epoch*"))
            ],
            float,
        )
        for fold in range(3)
    ]
    everyone = np.concatenate(folds)
    between = sum(len(fold) * (fold.mean(axis=0) - everyone.mean(axis=0)) ** 2 for fold in folds) / len(everyone)
    counted = everyone.mean(axis=0) > 0.01
    expected = between[counted].sum() / everyone.var(axis=0)[counted].sum()
    assert 0.5 < expected < 0.999
    assert predict(model, checkpoint="*epoch*").between_fold_share()["lesion"] == pytest.approx(expected, abs=1e-5)
    assert np.isnan(predict(model, folds=[0]).between_fold_share()["lesion"])


@given(st.integers(members.FIRST_STEP, members.STEPS - 1))
def test_stored_steps_cut_exactly(step):
    threshold = np.float32(step / members.STEPS)
    near = np.array(
        [np.nextafter(threshold, 0, dtype="f4"), threshold, np.nextafter(threshold, 2, dtype="f4"), 0, 1], "f4"
    )
    values = np.concatenate([near, np.random.default_rng(step).random(1000, np.float32)])
    np.testing.assert_array_equal(members.to_steps(values) >= step, values > threshold)


def test_a_temporary_file_on_a_full_disk_goes_without_a_traceback(monkeypatch):
    class FullDisk(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    files, unraisable = [io.BufferedRandom(FullDisk())], []
    monkeypatch.setattr(workspace.tempfile, "TemporaryFile", lambda dir: files[0])
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    monkeypatch.setattr(workspace, "free_memory", lambda: 0)
    store = workspace.SpillStore(workspace.Workspace())
    store.put("ones", np.ones((2, 2)))  # stays in the buffer
    del store
    gc.collect()
    assert files[0].closed and not unraisable
