"""A budget of passes: how it is dealt, what each pass computes, and a lone checkpoint's mirrors as members."""

import itertools
import json
from collections import Counter
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import nnunet_unc
from nnunet_unc.calibration.file import ensemble_id
from nnunet_unc.inference.members import Member, deal_passes, fast_passes
from nnunet_unc.inference.network import MemberNetwork
from nnunet_unc.inference.sliding_window import TiledImage
from nnunet_unc.inference.views import View, mirror_combinations
from nnunet_unc.models.checkpoints import Checkpoint

EXACT = {"precision": "fp32", "device": "cpu"}


def full_members(folds, epochs, samples, axes):
    view = View(tuple(mirror_combinations(range(axes))))
    fields = {"sha256": "", "trainer": "", "configuration": "", "mirror_axes": (), "record": None, "stamp": (0, 0)}
    checkpoints = [
        Checkpoint(Path(f"{fold}/{epoch}"), fold=fold, epoch=epoch, training_settings={}, **fields)
        for fold, epoch in itertools.product(range(folds), range(epochs))
    ]
    return [Member(None, checkpoint, n, view) for checkpoint in checkpoints for n in range(samples) or [None]]


def is_even(counts, keys):
    return max(counts[key] for key in keys) - min(counts[key] for key in keys) <= 1


@settings(max_examples=200)
@given(st.integers(1, 6), st.integers(1, 11), st.integers(0, 4), st.integers(0, 3), st.integers(1, 120))
def test_passes_are_dealt_evenly_and_never_twice(folds, epochs, samples, axes, passes):
    full = full_members(folds, epochs, samples, axes)
    dealt = deal_passes(full, passes)
    assert len(set(dealt)) == len(dealt) == passes and all(len(member.view.mirrors) == 1 for member in dealt)
    assert is_even(Counter(member.checkpoint.fold for member in dealt), range(folds))
    assert is_even(Counter(member.view.mirrors[0] for member in dealt), full[0].view.mirrors)
    for fold in range(folds):
        assert is_even(Counter(m.checkpoint.epoch for m in dealt if m.checkpoint.fold == fold), range(epochs))
    order = [(member.checkpoint.fold, member.checkpoint.epoch, member.sample) for member in dealt]
    assert order == sorted(order, key=lambda key: (*key[:2], key[2] or 0))
    assert any(member.view.variation for member in dealt) == (passes > len(full) * 2**axes)


def test_a_few_passes_take_snapshots_that_lie_apart_and_flip_each_axis_in_half():
    dealt = deal_passes(full_members(5, 10, 0, 3), 10)
    assert [member.checkpoint.epoch for member in dealt] == [4, 9] * 5
    assert Counter(axis for member in dealt for axis in member.view.mirrors[0]) == {0: 5, 1: 5, 2: 5}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ((5, 10, 0, 3), 50),
        ((5, 1, 0, 3), 10),
        ((3, 1, 0, 3), 12),
        ((5, 1, 10, 2), 50),
        ((1, 1, 0, 3), 8),
        ((5, 1, 0, 0), 5),
    ],
)
def test_the_budget_of_fast(model, expected):
    assert fast_passes(full_members(*model)) == expected


def stock_logits(model, image):
    """A function from a checkpoint's file and a tile to its logits, and the normalised image as that tile."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(model), [0])

    def logits(path, tile):
        predictor.network.load_state_dict(torch.load(path, weights_only=False)["network_weights"])
        return predictor.network.eval()(torch.tensor(tile.copy(), dtype=torch.float32)[None, None])[0].detach().numpy()

    return logits, (image - image.mean()) / image.std()


def lesion_probability(logits):
    return 1 / (1 + np.exp(logits[0] - logits[1]))


@pytest.mark.parametrize(("patch", "mirror"), [((8, 16, 16), True), ((32, 32), True), ((8, 32, 32), False)])
def test_each_pass_is_one_checkpoint_on_one_view(patch, mirror, tmp_path):
    model = fakes.make_model(tmp_path, fakes.plans_json(patch=patch, spacing=(1,) * len(patch)))
    ensemble = nnunet_unc.Ensemble(model, passes=11, mirror=mirror, **EXACT)
    image = fakes.noise(patch)
    logits, tile = stock_logits(model, image)
    members = []
    for member in ensemble.members:
        (axes,), shifts = member.view.mirrors, np.array(member.view.shifts(patch))
        varied = member.view.with_intensities(torch.tensor(tile)[None])[0].numpy()
        assert abs(varied.mean()) < 1e-5 and abs(varied.std() - 1) < 1e-5
        seen = np.flip(ndimage.shift(varied, shifts, order=0, mode="nearest"), axes)
        probability = np.flip(lesion_probability(logits(member.checkpoint.path, seen)), axes)
        members.append(ndimage.shift(probability, -shifts, order=0, mode="nearest"))
    assert len(np.unique(np.round(members, 3), axis=0)) == 11
    assert mirror or not any(member.view.mirrors[0] for member in ensemble.members)
    found = ensemble.predict_array(image.reshape(1, -1, *patch[-2:]), (1, 1, 1))
    np.testing.assert_allclose(found.probability().squeeze(), np.mean(members, 0), atol=1e-5)
    np.testing.assert_allclose(found.variance().squeeze(), np.var(members, 0), atol=1e-5)


def test_a_variation_is_mild_and_keeps_the_order_of_intensities_and_the_masked_background():
    image = torch.tensor(np.stack([fakes.noise(), fakes.noise(seed=1) > 1, 0 * fakes.noise()]))
    image[0, :2] = 0
    for view in (View(((),), variation) for variation in range(1, 30)):
        varied = view.with_intensities(image)
        assert 0 < (varied[0] - image[0]).abs().mean() < 0.1 and not varied[0, :2].any()
        assert (varied[0, 2:].flatten()[image[0, 2:].flatten().argsort()].diff() >= 0).all()
        torch.testing.assert_close(varied[1:], image[1:])  # as a cascade's masks are
        assert view.shifts((8, 16, 128))[0] == 0 and max(map(abs, view.shifts((128, 128)))) <= 2


@pytest.mark.parametrize("labels", [fakes.LESION, fakes.CLASSES, fakes.REGIONS])
def test_a_lone_checkpoint_has_its_mirrors_as_members_and_the_probability_of_their_mean(labels, tmp_path):
    model = fakes.make_model(tmp_path, fakes.plans_json(spacing=(1.3, 1, 0.8)), fakes.dataset_json(labels))
    (path,) = fakes.make_images(tmp_path / "in", "a").iterdir()
    pair, lone = nnunet_unc.Ensemble(model, **EXACT), nnunet_unc.Ensemble(model, folds=[0], **EXACT)
    expected, found = pair.run(pair.prepare([path], None), pair.members[:1]), lone.predict_files(path)
    assert (expected.members, found.members) == (1, 8)
    np.testing.assert_array_equal(found.segmentation(), expected.segmentation())
    for label in lone.dataset.labels.names:
        np.testing.assert_allclose(found.probability(label), expected.probability(label), atol=1e-5)
        assert found.variance(label).max() > 1e-3


def test_out_of_fold_gives_each_case_the_mirrors_of_its_fold(tmp_path, cli):
    model, images = fakes.make_model(tmp_path / "model"), fakes.make_images(tmp_path / "in", shape=(8, 16, 16))
    (tmp_path / "splits.json").write_text(json.dumps([{"train": ["b"], "val": ["a"]}, {"train": ["a"], "val": ["b"]}]))
    predict = ["predict", "-m", model, "-i", images, "--precision", "fp32", "-o"]
    cli(*predict, tmp_path / "out", "--out-of-fold", "--splits", tmp_path / "splits.json")
    cli(*predict, tmp_path / "one", "-f", 1)
    for kind in ("probability", "variance"):
        found, expected = (fakes.load(tmp_path / run / kind / "lesion/b.nii.gz") for run in ("out", "one"))
        np.testing.assert_array_equal(found, expected)
    assert fakes.table(tmp_path / "out/cases.csv")["pairwise_dice"].between(0, 1, inclusive="neither").all()
    assert nnunet_unc.open_result(tmp_path / "out").run.ensemble == nnunet_unc.Ensemble(model).fingerprint


def test_fast_is_its_number_of_passes(tmp_path, cli, monkeypatch):
    model, images = fakes.make_model(tmp_path / "model", snapshots=3), fakes.make_images(tmp_path / "in", "a")
    tiles, call = [], MemberNetwork.__call__
    monkeypatch.setattr(MemberNetwork, "__call__", lambda self, batch: tiles.append(len(batch)) or call(self, batch))
    predict = ["predict", "-m", model, "-i", images, "--precision", "fp32", "-o"]
    cli(*predict, tmp_path / "fast", "--fast")
    assert sum(tiles) == 8 * 12  # tiles, passes
    cli(*predict, tmp_path / "twelve", "--passes", 12)
    assert fakes.contents(tmp_path / "fast") == fakes.contents(tmp_path / "twelve")
    views = [member["view"] for member in json.loads((tmp_path / "fast/run.json").read_text())["members"]]
    assert views[:3] == ["no mirror", "mirror 0,1,2", "mirror 0"]
    assert "passes" in cli(*predict, tmp_path / "fast", status=2)
    assert "either it or --passes" in cli(*predict, tmp_path / "both", "--fast", "--passes", 3, status=2)
    assert "from 1 to 1000" in cli(*predict, tmp_path / "none", "--passes", 0, status=2)


def test_a_calibration_of_another_budget_or_of_the_earlier_fast_does_not_match(tmp_path):
    model = fakes.make_model(tmp_path)
    ensembles = [nnunet_unc.Ensemble(model, **options) for options in ({}, {"fast": True}, {"passes": 16})]
    recorded = [*(ensemble.settings for ensemble in ensembles), ensembles[0].settings | {"fast": True}]
    assert len({ensemble_id(ensembles[0].fingerprint, settings) for settings in recorded}) == 4


@pytest.mark.parametrize("heads", [2, 9])
def test_blending_gives_back_what_a_network_of_single_voxels_computes(heads):
    image, factors = torch.tensor(fakes.noise((11, 30, 13)))[None], torch.arange(heads).view(-1, 1, 1, 1)

    def network(tiles):
        return (tiles * factors).contiguous(memory_format=torch.channels_last_3d)

    tiled = TiledImage(image, (8, 16, 16), 0.5, slab_rows=3)
    slabs = list(tiled.blended_logits(network, View(((), (0, 2), (1,))), 4, lambda share: None))
    torch.testing.assert_close(torch.cat(slabs, 1), image * factors)
    assert all(slab.stride(-1) == 1 for slab in slabs)
