"""Settings, schedules, the focal loss and the augmentation, each on its own."""

import json
import math

import fakes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.models.plans import apply_settings
from nnunet_unc.settings import TRAINERS, TrainingSettings
from nnunet_unc.trainers import schedule
from nnunet_unc.trainers.augmentation import LesionPreservingAugmentation
from nnunet_unc.trainers.focal import FocalLoss


def value_and_gradient(loss, logits):
    logits = logits.clone().requires_grad_()
    value = loss(logits)
    return value.detach(), *torch.autograd.grad(value, logits)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_gamma_0_is_cross_entropy(classes, weighted):
    torch.manual_seed(0)
    logits, target = torch.randn(2, classes, 4, 5, 6), torch.randint(classes + 1, (2, 1, 4, 5, 6))
    weights = [0.2, 3.0, 1.0][:classes] if weighted else None
    torch.testing.assert_close(
        value_and_gradient(lambda x: FocalLoss(0, weights, ignore=classes)(x, target.short()), logits),
        value_and_gradient(
            lambda x: functional.cross_entropy(
                x, target[:, 0], weights and torch.tensor(weights), ignore_index=classes
            ),
            logits,
        ),
    )


def test_gamma_0_is_binary_cross_entropy_for_regions():
    torch.manual_seed(0)
    logits, target = torch.randn(2, 3, 5, 6), torch.rand(2, 3, 5, 6) > 0.7
    torch.testing.assert_close(
        value_and_gradient(lambda x: FocalLoss(0, regions=True)(x, target), logits),
        value_and_gradient(lambda x: functional.binary_cross_entropy_with_logits(x, target.float()), logits),
    )


@given(st.integers(0, 99), st.floats(0, 4), st.booleans())
def test_focal_equals_its_formula(seed, gamma, regions):
    torch.manual_seed(seed)
    logits, weights = torch.randn(2, 3, 9, 9, dtype=torch.float64), torch.tensor([1.0, 2.0, 5.0])
    target = torch.rand(2, 3, 9, 9) > 0.5 if regions else torch.randint(3, (2, 1, 9, 9))

    def literal(x):
        p = torch.where(target, x.sigmoid(), 1 - x.sigmoid()) if regions else x.softmax(1).gather(1, target)
        focus = (torch.where(target, weights[:, None, None], 1) if regions else weights[target]) * (1 - p) ** gamma
        return (focus * -p.log()).sum() / focus.sum().detach()

    ours = FocalLoss(gamma, weights.tolist(), regions=regions)
    torch.testing.assert_close(
        value_and_gradient(lambda x: ours(x, target), logits), value_and_gradient(literal, logits)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("classes", "regions"), [(2, False), (3, False), (2, True)])
def test_focal_is_finite_at_the_extremes(classes, regions, dtype):
    logits = torch.tensor([[-30.0, 30, 30, -30], [30, -30, -30, 30], [0, 0, 0, 0]], dtype=dtype)[None, :classes]
    for ignored in ([False, False, False, True], [True] * 4):
        ignored, label = torch.tensor(ignored), torch.tensor([1, 1, 0, 0])
        target = (
            torch.stack([label == 0, label == 1, ignored])[None]
            if regions
            else torch.where(ignored, 9, label)[None, None]
        )
        value, gradient = value_and_gradient(
            lambda x, t=target: FocalLoss(0.5, regions=regions, ignore=9)(x, t), logits
        )
        assert value.isfinite() and gradient.isfinite().all()
        assert not gradient[..., ignored].any()
        assert (value == 0) == ignored.all()


def test_focal_learns_lesions_that_fill_a_thousandth():
    """Under nnU-Net's own optimiser and gradient clipping."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, 3, padding=1),
        torch.nn.InstanceNorm2d(8, affine=True),
        torch.nn.LeakyReLU(),
        torch.nn.Conv2d(8, 2, 1),
    )
    optimiser = torch.optim.SGD(network.parameters(), 0.01, momentum=0.99, nesterov=True, weight_decay=3e-5)
    for step in range(400):
        optimiser.param_groups[0]["lr"] = 0.01 * (1 - step / 400) ** 0.9
        target = torch.zeros(4, 1, 64, 64)
        for sample, (y, x) in zip(target, torch.randint(62, (4, 2)), strict=True):
            sample[0, y : y + 2, x : x + 2] = 1
        logits = network(torch.randn_like(target) + 6 * target)
        optimiser.zero_grad()
        FocalLoss(2)(logits, target).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 12)
        optimiser.step()
    found = logits.argmax(1, keepdim=True)
    assert 2 * (found * target).sum() / (found.sum() + target.sum()) > 0.8


def rate(settings, scores, iteration=0):
    return schedule.learning_rate(settings, [0.5] * scores if isinstance(scores, int) else scores, iteration)


def test_cyclic_schedule():
    settings = TrainingSettings(**TRAINERS["nnUNetTrainerCyclicSampling"])
    assert [rate(settings, epoch) for epoch in (0, 400, 800)] == [0.01, 0.1, 0.1]
    assert rate(settings, 600) == pytest.approx(0.01 * 0.5**0.9)
    assert (
        rate(settings, 319)
        > rate(settings, 320)
        == rate(settings, 399)
        == rate(settings, 1199)
        == pytest.approx(0.01 * 0.2**0.9)
    )
    assert sorted(schedule.snapshots_up_to(settings, 1200)) == [*range(391, 401), *range(791, 801), *range(1191, 1201)]


def test_small_lesion_schedule():
    settings = TrainingSettings(**TRAINERS["nnUNetTrainerSmallLesion"])
    assert [rate(settings, 0), rate(settings, 0, 199), rate(settings, 1, 149)] == pytest.approx(
        [0.01 / 400, 0.005, 0.01]
    )
    rising = [0, 0.1, 0.3]
    assert [rate(settings, rising + [0.2] * flat) for flat in (9, 10, 19, 20, 390)] == [
        0.01,
        0.005,
        0.005,
        0.0025,
        1e-7,
    ]
    assert rate(settings, [0] * 30) == rate(settings, [math.nan] * 30) == 0.01
    assert [schedule.should_stop(settings, rising + [0.3] * flat) for flat in (99, 100)] == [False, True]


@given(
    st.lists(st.sampled_from([0, 0.1, 0.2, 0.3, 0.4, math.nan]), min_size=12, max_size=12),
    st.integers(0, 4),
    st.sampled_from(["best", "last"]),
    st.sampled_from([None, 2]),
    st.sampled_from([1, 3]),
)
def test_the_weights_needed_at_the_end_were_held_all_along(scores, count, keep, patience, cycles):
    settings = TrainingSettings(
        epochs=12, snapshots=count, keep=keep, early_stop_patience=patience, schedule="cyclic", cycles=cycles
    )
    on_disk = set()
    for now in range(1, 13):
        if now in (held := schedule.epochs_to_hold(settings, scores[:now])):
            on_disk = (on_disk | {now}) & held
        if schedule.should_stop(settings, scores[:now]):
            break
    kept = schedule.kept_epoch(settings, scores[:now])
    assert schedule.snapshots_up_to(settings, kept) | ({kept} - {now}) <= on_disk


@pytest.mark.parametrize(
    ("spacing", "median", "patch", "last_stride"),
    [((1, 1, 1), (182, 218, 182), [96, 96, 96], [2, 2, 2]), ((6.6, 0.9, 0.9), (21, 256, 256), [14, 96, 96], [2, 2, 2]),
     ((1, 1, 1), (35, 50, 35), [40, 56, 40], [2, 2, 2]), ((0.5, 0.5), (512, 512), [96, 96], [2, 2])],
)  # fmt: skip
def test_the_small_lesion_network_adapts_to_the_plans(spacing, median, patch, last_stride):
    planned = fakes.configuration([64] * len(spacing), spacing, median_image_size_in_voxels=median)
    settings = TrainingSettings(**TRAINERS["nnUNetTrainerSmallLesion"])
    changes = apply_settings(planned, settings, LabelScheme.from_dataset(fakes.dataset_json()), "")
    network = changes["architecture"]["arch_kwargs"]
    assert (changes["patch_size"], changes["batch_size"], network["features_per_stage"]) == (
        patch,
        8,
        [32, 64, 128, 256],
    )
    assert network["norm_op"] == f"torch.nn.BatchNorm{len(spacing)}d"
    assert network["strides"][-1][-2:] == last_stride[-2:]
    assert not (np.array(patch) % np.prod(network["strides"], axis=0)).any()


def test_augmentation_shares_and_alignment():
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    mask = torch.zeros(1, 6, 16, 16, dtype=torch.int16)
    mask[0, 1:3, 3:6, 8:12] = 1
    image = mask * 10.0 + torch.linspace(0, 0.5, 16)
    augment, kinds = LesionPreservingAugmentation((6, 16, 16), (5, 1, 1), (0, 1, 2)), []
    for _ in range(600):
        sample = augment(image=image.clone(), segmentation=mask.clone())
        lesion, values = sample["segmentation"] == 1, sample["image"]
        assert lesion.any() and values[lesion].mean() > 7 and lesion.any(dim=(0, 2, 3)).sum() == 2
        kinds.append("same" if values.equal(image) else "lossless" if len(values.unique()) <= 32 else "affine")
    assert [kinds.count(kind) / 600 for kind in ("same", "lossless", "affine")] == pytest.approx(
        [0.5, 0.4, 0.1], abs=0.05
    )


@pytest.fixture
def plans(tmp_path, monkeypatch):
    content = fakes.plans_json(next_stage="cascade")
    content["configurations"]["cascade"] = fakes.configuration(previous_stage="net")
    (folder := tmp_path / "Dataset001_Test").mkdir()
    (folder / "dataset.json").write_text(json.dumps(fakes.dataset_json()))
    (folder / "nnUNetPlans.json").write_text(json.dumps(content))
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
    return lambda: json.loads((folder / "nnUNetPlans.json").read_text())["configurations"]


def test_configure_merges_and_pairs_cascade_stages(plans, cli):
    cli("configure", "-d", 1, "-c", "net", "--name", "one", "--set", "epochs=20", "features=4,8")
    cli("configure", "-d", 1, "-c", "one", "--name", "two", "--set", "loss=focal", "--set", "learning_rate=1e-3")
    merged = {"epochs": 20, "features": [4, 8], "loss": "focal", "learning_rate": 0.001}
    assert plans()["two"] == {"inherits_from": "one", "nnunet_unc": merged}
    assert plans()["one"]["next_stage"] is None
    printed = cli("configure", "-d", 1, "-c", "cascade", "--name", "both", "--set", "epochs=30")
    assert printed.index("both_lowres 0") < printed.index("both 0")
    assert (plans()["both_lowres"]["next_stage"], plans()["both"]["previous_stage"]) == ("both", "both_lowres")
    assert "--overwrite" in cli("configure", "-d", 1, "-c", "net", "--name", "one", "--set", "epochs=21", status=2)
    assert "did not write" in cli("configure", "-d", 1, "-c", "one", "--name", "net", "--overwrite", status=2)
    assert "inherits from itself" in cli("configure", "-d", 1, "-c", "two", "--name", "one", "--overwrite", status=2)


@pytest.mark.parametrize(
    "setting",
    ["epohcs=3", "epochs=0", "epochs=2.5", "epochs=true", "snapshots=201", "dropout=1", "loss=dice", "focal_gamma=1",
     "cycles=2", "learning_rate=nan", "patch_size=15,16,16", "patch_size=16,16", "features=8", "epochs",
     "class_weights=1,2,3 loss=focal"],
)  # fmt: skip
def test_an_impossible_setting_is_named(setting, plans, cli):
    before = plans()
    assert setting.partition("=")[0] in cli(
        "configure", "-d", 1, "-c", "net", "--name", "x", "--set", *setting.split(), status=2
    )
    assert plans() == before
