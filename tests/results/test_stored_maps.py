"""The rounding of a result's maps, the boxes that they are written and read within, and what `apply` shares."""

import gzip
import json
import os
import shutil
import stat
from pathlib import Path

import fakes
import nibabel
import numpy as np
import pytest
from scipy.special import entr, expit, softmax

import nnunet_unc
from nnunet_unc.calibration.bounds.generous import generous_mask
from nnunet_unc.io.images import nifti
from nnunet_unc.io.images.medical import Itk
from nnunet_unc.uncertainty.quantization import quantizer_of
from nnunet_unc.workflows import report

LIMIT = 5e-4
STORED = Path(__file__).parents[1] / "stored"


def probes(kind, largest):
    """Every edge with its neighbours, and random values of all magnitudes."""
    edges, rng = quantizer_of(kind).edges, np.random.default_rng(0)
    random = np.r_[rng.uniform(0, largest, 20_000), expit(rng.uniform(-30, 20, 20_000)) * largest, 0, largest]
    values = np.sort(np.r_[edges, np.nextafter(edges, 0), np.nextafter(edges, 99), random].astype(np.float32))
    return values[values <= largest]


@pytest.mark.parametrize(
    ("kind", "largest"), [("probability", 1), ("variance", 0.25), ("entropy", 11), ("mutual_information", 11)]
)
def test_rounding_keeps_the_order_and_moves_no_value_far(kind, largest):
    levels, values = quantizer_of(kind), probes(kind, largest)
    rounded = levels.round(values)
    np.testing.assert_array_equal(rounded, levels.values[np.searchsorted(levels.edges, values, side="right")])
    assert np.abs(rounded - values).max() < LIMIT and (np.diff(rounded) >= 0).all() and rounded[0] == 0
    np.testing.assert_array_equal(levels.round(rounded), rounded)


def test_no_probability_is_rounded_past_a_threshold_and_small_ones_are_kept():
    values = probes("probability", 1)
    rounded = quantizer_of("probability").round(values)
    for threshold in (np.arange(1, 201) / 200).astype(np.float32):
        assert np.array_equal(rounded > threshold, values > threshold)
        assert np.array_equal(rounded >= threshold, values >= threshold)
    kept = values >= 2**-24
    assert np.abs(np.log2(rounded[kept] / values[kept])).max() <= 1


def test_a_mean_logit_is_as_fine_as_a_probability():
    logits = np.random.default_rng(0).uniform(-20, 20, 50_000).astype(np.float32)
    rounded = quantizer_of("mean_logit").round(logits)
    edges, values = quantizer_of("mean_logit").edges, quantizer_of("mean_logit").values
    for probe in (logits, edges, np.nextafter(edges, -np.inf)):
        np.testing.assert_array_equal(
            quantizer_of("mean_logit").round(probe), values[np.searchsorted(edges, probe, "right")]
        )
    assert np.abs(expit(rounded) - expit(logits)).max() < 1.1 * LIMIT
    assert np.abs(rounded - logits)[logits > -1].max() <= 2**-9 and (rounded[logits < -17] == -128).all()


@pytest.mark.parametrize("threshold", [2e-7, 9e-4, 0.0131, 0.5])
def test_an_earlier_generous_threshold_loses_no_voxel_to_the_rounding(threshold):
    values = probes("probability", 1)
    stored = generous_mask(quantizer_of("probability").round(values), threshold) > 0
    assert stored[values >= np.float32(threshold)].all() and not stored[values < threshold / 4].any()


@pytest.mark.parametrize("thorough", [True, False])
@pytest.mark.parametrize("box", [np.s_[3:6, 2:9, 1:4], np.s_[0:11, 0:10, 0:7], np.s_[0:0, 0:0, 0:0]])
def test_a_box_is_written_as_one_ordinary_gzip_stream(box, thorough, tmp_path, monkeypatch):
    monkeypatch.setattr(nifti, "_MAX_THOROUGH_VOXELS", 10**6 if thorough else 0)
    monkeypatch.setattr(nifti, "BLOCK_BYTES", 600)
    expected = np.full((11, 10, 7), -128, np.float32)
    expected[box] = fakes.noise(expected.shape)[box]
    grid = Itk().grid(fakes.save(tmp_path / "like.nii.gz", expected, fakes.oblique()))
    nifti.write_box(path := tmp_path / "a.nii.gz", expected[box], box, -128, grid)
    Itk().write(tmp_path / "whole.nii", expected, grid)
    assert gzip.decompress(path.read_bytes()) == (tmp_path / "whole.nii").read_bytes()
    assert path.read_bytes().count(b"\x1f\x8b\x08") == 1  # some viewers read only a file's first stream
    np.testing.assert_array_equal(fakes.load(path), expected)
    np.testing.assert_array_equal(np.asarray(nibabel.load(path).dataobj).T, expected)
    np.testing.assert_array_equal(nifti.read_box(path, box), expected[box])


def test_near_ties_keep_their_class_in_the_stored_maps(tmp_path):
    logits = 0.003 * np.array([[fakes.noise(seed=3 * member + head) for head in range(3)] for member in range(2)])
    stack = softmax(logits, axis=1)
    nnunet_unc.combine(fakes.make_members(tmp_path, {"a": stack}, fakes.CLASSES), tmp_path / "out")
    nnunet_unc.apply(tmp_path / "out", tmp_path / "again", connectivity=6)
    mean = stack.mean(axis=0)
    clear = np.diff(np.sort(mean, axis=0)[1:], axis=0)[0] > 1e-6
    np.testing.assert_array_equal(fakes.load(tmp_path / "out/a.nii.gz")[clear], mean.argmax(axis=0)[clear])
    np.testing.assert_array_equal(fakes.load(tmp_path / "again/a.nii.gz"), fakes.load(tmp_path / "out/a.nii.gz"))
    assert np.abs(fakes.load(tmp_path / "out/probability/liver/a.nii.gz") - mean[1]).max() < LIMIT


@pytest.fixture(scope="module")
def organs(tmp_path_factory):
    """Two small organs in five scans. Each reference also has a part where the model gives a probability of 0."""
    root, voxels, stacks = tmp_path_factory.mktemp("organs"), np.indices((20, 30, 28)), {}
    for case in range(5):
        centres = np.array([[6, 8, 8], [12, 20, 18]]) + np.random.default_rng(case).normal(0, 0.7, (3, 2, 3))
        distances = np.linalg.norm(voxels - centres[..., None, None, None], axis=2)
        stack = softmax(np.concatenate([0 * distances[:, :1], 5 * (3 - distances)], axis=1), axis=1)
        stacks[f"c{case}"], truth = stack[:2], stack[2].argmax(axis=0)
        truth[19, :2, 25:] = 1
        fakes.save(root / f"truth/c{case}.nii.gz", truth.astype(np.uint8))
        fakes.save(root / f"region/c{case}.nii.gz", (voxels[1] < 22).astype(np.uint8))
    nnunet_unc.combine(fakes.make_members(root, stacks, fakes.CLASSES), root / "out")
    return root, stacks


def test_maps_are_read_within_their_boxes(organs):
    root, stacks = organs
    case = nnunet_unc.open_result(root / "out").case("c0")
    assert case.boxed_map("probability", "liver").values.size < case.mask.size / 5
    expected = {"probability": stacks["c0"][:, 1].mean(axis=0), "variance": stacks["c0"][:, 1].var(axis=0)}
    for kind, values in expected.items():
        np.testing.assert_array_equal(case.map(kind, "liver"), fakes.load(root / f"out/{kind}/liver/c0.nii.gz"))
        assert np.abs(case.map(kind, "liver") - values).max() < LIMIT
    assert np.abs(case.map("entropy", "liver") - entr(stacks["c0"].mean(axis=0)).sum(axis=0)).max() < LIMIT


def test_boxes_change_no_number(organs, tmp_path, monkeypatch):
    """Without the boxes in its records, a result is read and scored on the whole image."""
    root, _ = organs
    whole = shutil.copytree(root / "out", tmp_path / "out")
    for record in whole.glob("members/*.json"):
        fakes.edit_json(record, lambda content: content.pop("boxes"))
    monkeypatch.setattr(report, "page_files", lambda *_, **__: {})
    for name, result in (("boxed", root / "out"), ("whole", whole)):
        nnunet_unc.write_report(result, root / "truth", tmp_path / name, mask=root / "region")
        nnunet_unc.calibrate(
            result, root / "truth", tmp_path / f"{name}.json", method="platt", held_out=True, level=0.6
        )
    boxed, expected = (fakes.table(tmp_path / name / "metrics.csv") for name in ("boxed", "whole"))
    np.testing.assert_allclose(boxed["value"], expected["value"], rtol=1e-6)
    fits = [nnunet_unc.Calibration.read(tmp_path / f"{name}.json").labels["liver"] for name in ("boxed", "whole")]
    assert fits[0].cross_validation == pytest.approx(fits[1].cross_validation) and fits[0].bounds == fits[1].bounds


def test_apply_copies_what_it_does_not_change(organs, tmp_path, monkeypatch):
    """A link would let a write into one folder change the other, and a read-only file stops `cp -r` onto a backup."""
    monkeypatch.setattr(os, "geteuid", lambda: 1000, raising=False)
    source = shutil.copytree(organs[0] / "out", tmp_path / "source")
    nnunet_unc.apply(source, out := tmp_path / "out", min_lesion_voxels=2)
    for name in ("probability/liver/c0.nii.gz", "entropy/c0.nii.gz", "members/c0.npz"):
        assert (out / name).read_bytes() == (source / name).read_bytes() and not (out / name).samefile(source / name)
    assert all(path.stat().st_mode & stat.S_IWUSR for path in tmp_path.rglob("*"))


@pytest.fixture(scope="module")
def lone_checkpoint(tmp_path_factory):
    """One checkpoint's results: with its mirrors as members, and as one member, as format 2 had it."""
    root = tmp_path_factory.mktemp("lone")
    checkpoint = sorted((STORED / "format2/model").rglob("*.pth"))[-1]
    ensemble = nnunet_unc.Ensemble(
        STORED / "format2/model", folds=checkpoint.parent.name[5:], checkpoint=checkpoint.name, precision="fp32"
    )
    nnunet_unc.predict(ensemble, STORED / "format2/images", root / "mirrors", save_probabilities=True)
    nnunet_unc.combine([root / "mirrors"], root / "one")
    mirrors = json.loads((root / "mirrors/run.json").read_text())
    kept = {key: value for key, value in mirrors["settings"].items() if key != "save_probabilities"}
    fakes.edit_json(root / "one/run.json", lambda run: run.update(ensemble=mirrors["ensemble"], settings=kept))
    return root


def calibration_of(result, path, **changes):
    """The stored calibration, as if it had been fitted on a result's ensemble."""
    content = json.loads((STORED / "format2/calibration.json").read_text())
    content |= {"ensemble": nnunet_unc.open_result(result).run.ensemble_id, "shift_alarm": None, **changes}
    fit, alone = content["labels"]["lesion"], changes["members"] == 1
    doubt = "mean_entropy" if alone else "lsu"
    fit["lesion_model"] = {"doubt": doubt, "size": "voxels", "coefficients": [-6, 0.3], "intercept": 2}
    for model in fit["case_models"]:
        model["coefficients"][2] = 0 if alone else 1  # that of the pairwise Dice
    path.write_text(json.dumps(content))
    return path


def test_a_fit_on_one_member_gives_the_same_when_the_mirrors_are_members(lone_checkpoint, tmp_path):
    file = calibration_of(lone_checkpoint / "one", tmp_path / "c.json", members=1)
    for name in ("one", "mirrors"):
        nnunet_unc.apply(lone_checkpoint / name, tmp_path / name, calibration=file)
    assert fakes.table(tmp_path / "mirrors/lesions.csv")["lsu"].notna().all()
    for table, columns in (("lesions", ["p_real"]), ("cases", ["expected_dice", "dice_low", "volume_high_ml"])):
        now, before = (fakes.table(tmp_path / name / f"{table}.csv")[columns] for name in ("mirrors", "one"))
        assert before.notna().any().all()
        np.testing.assert_allclose(now, before, atol=2e-3)


def test_a_fit_on_the_disagreement_of_mirrors_is_kept_to_mirrors(lone_checkpoint, tmp_path):
    count = len(nnunet_unc.open_result(lone_checkpoint / "mirrors").run.members)
    of_mirrors = calibration_of(lone_checkpoint / "mirrors", tmp_path / "a.json", members=count, checkpoints=1)
    of_folds = calibration_of(lone_checkpoint / "mirrors", tmp_path / "b.json", members=count, ensemble="other")
    tried = {"same": ("mirrors", of_mirrors), "one": ("one", of_mirrors), "folds": ("mirrors", of_folds)}
    for name, (source, file) in tried.items():
        nnunet_unc.apply(lone_checkpoint / source, tmp_path / name, calibration=file)
        assert ("p_real" in fakes.table(tmp_path / name / "lesions.csv")) == (name == "same")
        assert ("expected_dice" in fakes.table(tmp_path / name / "cases.csv")) == (name == "same")


def test_out_of_fold_mirrors_count_as_their_fold(tmp_path, monkeypatch):
    """Each case has one checkpoint, whose mirrors say nothing of how folds disagree."""
    model, cases = fakes.make_model(tmp_path / "model"), list("abcd")
    images, out = fakes.make_images(tmp_path / "images", cases, shape=(8, 16, 16)), tmp_path / "out"
    splits = [{"train": cases[2:], "val": cases[:2]}, {"train": cases[:2], "val": cases[2:]}]
    (tmp_path / "splits.json").write_text(json.dumps(splits))
    nnunet_unc.predict(nnunet_unc.Ensemble(model), images, out, out_of_fold=True, splits=tmp_path / "splits.json")
    for number, case in enumerate(cases):
        truth = fakes.load(out / f"probability/lesion/{case}.nii.gz") + 0.2 * fakes.noise((8, 16, 16), number) > 0.5
        fakes.save(tmp_path / f"truth/{case}.nii.gz", truth.astype(np.uint8))
    fitted = nnunet_unc.calibrate(out, tmp_path / "truth", tmp_path / "c.json")
    fit = fitted.labels["lesion"]
    assert (fitted.members, fitted.checkpoints, fitted.out_of_fold) == (8, 1, True)
    assert fit.case_models and not fit.bounds

    monkeypatch.setattr(report, "page_files", lambda *_, **__: {})
    nnunet_unc.write_report(out, tmp_path / "truth", tmp_path / "report")
    folds, dice = fakes.table(tmp_path / "report/folds.csv"), fakes.table(tmp_path / "report/cases.csv")["dice"]
    np.testing.assert_allclose(folds.loc[folds["metric"] == "dice", "value"], [dice[:2].mean(), dice[2:].mean()])
