"""--fast: the anchor scheme and its check."""

import itertools
import json
import shutil
from dataclasses import replace

import fakes
import numpy as np
import pytest
import torch

import nnunet_unc
from nnunet_unc.inference import shortcut
from nnunet_unc.inference.anchors import anchor_groups
from nnunet_unc.inference.network import MemberNetwork
from nnunet_unc.models.record import TrainingRecord
from nnunet_unc.settings import TrainingSettings


@pytest.fixture(scope="module")
def close(tmp_path_factory):
    return fakes.make_model(tmp_path_factory.mktemp("fast") / "model", folds=(0, 1, 2), snapshots=4, drift=0.0003)


@pytest.fixture(autouse=True)
def few_tiles(monkeypatch):
    monkeypatch.setattr(shortcut, "_TILES", (2, 2))


def checks(folder):
    return json.loads((folder / "run.json").read_text())["shortcut"][0]["checks"]


EVEN, ODD = [(), (2, 3), (2, 4), (3, 4)], [(2,), (3,), (4,), (2, 3, 4)]


@pytest.mark.parametrize(
    ("sets", "ram"),
    [
        ([[()], [(2,)], [(3,)], [(2, 3)]], 2**31),
        ([[()], [(2,)], [(3,)], [(2, 3)]], 0),
        ([[(), (2, 3)], [(2,), (3,)]], 2**31),
        ([[(), (2, 3, 4)], [(2,), (3, 4)], [(3,), (2, 4)], [(4,), (2, 3)]], 2**31),
        ([EVEN, ODD], 0),
    ],
)
def test_equal_to_the_formula_on_one_tile(sets, ram, tmp_path, monkeypatch):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    mirrors = [mirror for own in sets for mirror in own]
    patch = (16, 16) if len(mirrors) == 4 else (8, 16, 16)
    plans = fakes.plans_json(patch=patch, spacing=(1,) * len(patch))
    model = fakes.make_model(tmp_path / "model", plans, folds=[0], snapshots=5)
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(model), [0])
    states = [torch.load(path, weights_only=False)["network_weights"] for path in sorted(model.glob("*/*epoch*"))]
    image = fakes.noise((1, *patch)[-3:])
    tile = torch.tensor((image - image.mean()) / image.std()).reshape(1, 1, *patch)

    def logits(state, own):
        predictor.network.load_state_dict(state)
        return sum(predictor.network.eval()(tile.flip(mirror)).flip(mirror).detach() for mirror in own) / len(own)

    anchor = {key: sum(state[key] for state in states) / 5 for key in states[0]}
    turns = zip(states, itertools.cycle(sets))
    members = [logits(anchor, mirrors) + logits(state, own) - logits(anchor, own) for state, own in turns]
    expected = torch.cat(members).softmax(1)[:, 1].numpy().reshape(5, *image.shape)

    monkeypatch.setattr("nnunet_unc.uncertainty.storage.RAM_BYTES", ram)
    verdict = {"one_mirror": {"dice": 1}}
    monkeypatch.setattr(shortcut, "check", lambda _, groups, labels: (dict.fromkeys(groups, len(sets[0])), verdict))
    ensemble = nnunet_unc.Ensemble(model, fast=True, precision="fp32", device="cpu")
    found = ensemble.predict_array(image[None], (999 if len(patch) == 2 else 1, 1, 1))
    np.testing.assert_allclose(found.probability(), expected.mean(0), atol=1e-5)
    np.testing.assert_allclose(found.variance(), expected.var(0), atol=1e-5)


def test_close_snapshots_take_fewer_passes_and_agree(close, tmp_path, cli, monkeypatch):
    images = fakes.make_images(tmp_path / "in")
    predict = ["predict", "-m", close, "-i", images, "--precision", "fp32", "-o"]
    cli(*predict, tmp_path / "full")
    assert "holds for 3 of 3" in cli(*predict, tmp_path / "fast", "--fast")
    assert checks(tmp_path / "fast")[0]["as_used"]["variance_correlation"] > 0.99
    full, fast = (fakes.load(tmp_path / run / "variance/lesion/b.nii.gz").ravel() for run in ("full", "fast"))
    assert np.corrcoef(full, fast)[0, 1] > 0.999 and not np.array_equal(full, fast)

    before, tiles, call = fakes.contents(tmp_path / "fast"), [], MemberNetwork.__call__
    (tmp_path / "fast/b.nii.gz").unlink()
    monkeypatch.setattr(MemberNetwork, "__call__", lambda self, batch: tiles.append(len(batch)) or call(self, batch))
    cli(*predict, tmp_path / "fast", "--fast")
    assert sum(tiles) == 8 * 3 * (8 + 4)  # tiles, folds, passes; and no second check
    assert fakes.contents(tmp_path / "fast") == before and checks(tmp_path / "fast")
    assert "fast" in cli(*predict, tmp_path / "fast", status=2)


def test_snapshots_that_lie_far_apart_are_computed_in_full(close, tmp_path, cli):
    model = shutil.copytree(close, tmp_path / "model")
    shutil.rmtree(model / "fold_1")
    shutil.move(fakes.make_model(tmp_path / "far", folds=[1], snapshots=4, drift=0.3) / "fold_1", model)
    predict = ["predict", "-m", model, "-i", fakes.make_images(tmp_path / "in", ["a"]), "--precision", "fp32", "-o"]
    assert "holds for 2 of 3" in cli(*predict, tmp_path / "fast", "--fast")
    (check,) = checks(tmp_path / "fast")
    assert check["in_full"] == [[4, 5, 6, 7]] and not check["one_mirror"]["holds"] and check["as_used"]["holds"]
    assert "holds for 0 of 1" in cli(*predict, tmp_path / "alone", "--fast", "-f", 1)
    cli(*predict, tmp_path / "full", "-f", 1)
    history = ("id", "run", "fast", "shortcut")
    assert fakes.contents(tmp_path / "alone", history) == fakes.contents(tmp_path / "full", history)


def test_groups_that_narrowly_fail_get_more_mirrors(tmp_path, cli, monkeypatch):
    model = fakes.make_model(tmp_path / "model", snapshots=4, drift=0.003)
    predict = ["predict", "-m", model, "-i", fakes.make_images(tmp_path / "in", ["a"]), "--precision", "fp32", "-o"]
    cli(*predict, tmp_path / "full")
    printed = cli(*predict, tmp_path / "fast", "--fast")
    (check,) = checks(tmp_path / "fast")
    assert check["mirrors"] == [4, 2] and "with 4, 2 mirror(s)" in printed and not check["one_mirror"]["holds"]
    full, fast = (fakes.load(tmp_path / run / "variance/lesion/a.nii.gz").ravel() for run in ("full", "fast"))
    assert np.corrcoef(full, fast)[0, 1] > 0.99 and fast.sum() == pytest.approx(full.sum(), rel=0.05)

    tiles, call = [], MemberNetwork.__call__
    (tmp_path / "fast/a.nii.gz").unlink()
    monkeypatch.setattr(MemberNetwork, "__call__", lambda self, batch: tiles.append(len(batch)) or call(self, batch))
    cli(*predict, tmp_path / "fast", "--fast")
    assert sum(tiles) == 8 * (8 + 4 * 4) + 8 * (8 + 4 * 2)


def test_nothing_uncertain_is_no_proof(tmp_path, cli):
    model = fakes.make_model(tmp_path / "model", folds=[0], snapshots=3)
    for path in model.glob("*/*.pth"):
        fakes.set_logits(path, [9.0, 0.0])
    predict = ["predict", "-m", model, "-i", fakes.make_images(tmp_path / "in", ["a"]), "--fast", "-o"]
    assert "too little of a is uncertain" in cli(*predict, tmp_path / "out")
    assert checks(tmp_path / "out")[0]["anchored"] == []
    assert "nothing to save" in cli(*predict, tmp_path / "plain", "--disable_tta")


def test_weights_are_never_averaged_across_folds_seeds_or_restarts(close, tmp_path):
    members = nnunet_unc.Ensemble([close, shutil.copytree(close, tmp_path / "seed1")], folds=[0, 1]).members
    assert list(map(len, anchor_groups(members))) == [4] * 4
    assert list(map(len, anchor_groups([members[n] for n in (0, 1, 3)]))) == [2, 1]
    settings = TrainingSettings(epochs=4, schedule="cyclic", cycles=2)
    record = TrainingRecord(
        run_id="x", settings=settings, weights_epoch=0, snapshot_epochs=(), training_cases=(), validation_cases=()
    )
    cyclic = [replace(member, checkpoint=replace(member.checkpoint, record=record)) for member in members[:4]]
    assert list(map(len, anchor_groups(cyclic))) == [2, 2]


def test_one_compilation_serves_every_member(close, monkeypatch):
    graphs, compile_, image = [], torch.compile, fakes.noise((8, 16, 16))[None]
    expected = nnunet_unc.Ensemble(close, precision="fp32", device="cpu").predict_array(image, (1, 1, 1))
    monkeypatch.setenv("nnUNet_compile", "true")
    monkeypatch.setattr(torch, "compile", lambda m, **k: compile_(m, backend=lambda g, _: graphs.append(g) or g, **k))
    found = nnunet_unc.Ensemble(close, precision="fp32", device="cpu").predict_array(image, (1, 1, 1))
    np.testing.assert_allclose(found.variance(), expected.variance(), atol=1e-6)
    assert len(graphs) == 1
