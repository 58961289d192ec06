"""Leaving out the classes that are negligible in a block changes nothing, against a dense computation in float64."""

from contextlib import nullcontext
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
from pretend_cuda import CUDA, pretend_cuda
from scipy import ndimage
from scipy.special import entr, expit, softmax

import nnunet_unc
from nnunet_unc.inference.device import TorchWorkspace
from nnunet_unc.io.images.grid import Grid, Reorientation
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.results.maps import CaseMaps, most_probable_class
from nnunet_unc.runtime import memory
from nnunet_unc.uncertainty.accessors import MAPS, MEAN_LOGIT
from nnunet_unc.uncertainty.blocks import grid as blocks
from nnunet_unc.uncertainty.blocks.grid import CoarseSlabs, Interpolation
from nnunet_unc.uncertainty.prediction import Prediction
from nnunet_unc.uncertainty.quantization import quantizer_of
from nnunet_unc.uncertainty.workspace import _BYTES_BETWEEN_LOOKS, SpillStore, Workspace


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_SMALL_VALUES", 0)
    monkeypatch.setattr(blocks, "_BLOCK", (3, 4, 4))
    monkeypatch.setattr(blocks, "_FLAT_BLOCK", (1, 4, 5))


def scheme(count, regions=False):
    values = tuple((value,) for value in range(1, count + 1))
    return LabelScheme(
        tuple(f"l{value}" for (value,) in values), values, tuple(range(1, count + 1)) if regions else None
    )


def organ_logits(rng, heads, shape, members):
    """Cells around points that move from member to member. Now and then a member has a speck of another class."""
    centres, voxels = rng.uniform(0, shape, (heads, 3)), np.moveaxis(np.indices(shape), 0, -1)
    slope, logits = rng.choice([3, 12, 40]), []
    for _ in range(members):
        moved = centres + rng.normal(0, 0.4, centres.shape)
        member = -slope * np.linalg.norm(voxels - moved[:, None, None, None], axis=-1)
        member = (member - member.max(axis=0)).clip(-45) + rng.normal(4, 0.3, member.shape)
        member[rng.integers(heads), *rng.integers(shape)] = 60
        logits.append(member)
    return np.array(logits, np.float32)


def resampled(logits, interpolation):
    for axis, (source, target) in enumerate(zip(interpolation.source, interpolation.target, strict=True)):
        matrix = ndimage.zoom(
            np.eye(source), (target / source, 1), order=0 if axis == interpolation.nearest_axis else 1,
            mode="nearest", grid_mode=True,
        )  # fmt: skip
        logits = np.moveaxis(np.tensordot(logits.astype(float), matrix, (axis - 3, 1)), -1, axis - 3)
    return logits


def predicted(labels, frame, workspace, logits, interpolation, average="probabilities", groups=()):
    prediction = Prediction(labels, frame, workspace, average, groups)
    for member in logits:
        slabs = [workspace.from_host(slab) for slab in np.array_split(member, min(4, member.shape[1]), axis=1)]
        prediction.add_member(CoarseSlabs(slabs, interpolation), logits=True)
    return prediction.finish()


def check(prediction, frame, logits, average, groups):
    """Compare everything that a prediction gives with what its members' logits (members, heads, z, y, x) do."""
    labels, first = prediction.labels, prediction.labels.first_head

    def activated(values):
        return expit(values) if labels.regions else softmax(values, axis=-4)

    def entropy(p):
        return entr(p) + entr(1 - p) if labels.regions else entr(p).sum(axis=-4, keepdims=True).repeat(labels.heads, -4)

    members = activated(logits)
    mean, mean_logit = members.mean(axis=0), logits.mean(axis=0)
    probability = activated(mean_logit) if average == "logits" else mean
    expected = {
        "probability": probability,
        "variance": members.var(axis=0),
        "entropy": entropy(mean),
        "mutual_information": entropy(mean) - entropy(members).mean(axis=0),
    }
    for head, label in enumerate(labels.names, first):
        for kind, values in expected.items():
            np.testing.assert_allclose(
                prediction.map(kind, label), frame.restore(values[head]), atol=1.2e-5, err_msg=kind
            )
        floor = 2.0**-24  # the log loss reads everything above it, and a member that is left out costs no more
        np.testing.assert_allclose(frame.view(prediction.probability(label)), probability[head], rtol=1e-3, atol=floor)
        if average != "logits":
            matters = activated(mean_logit)[head] > floor
            stored = frame.view(prediction.map(MEAN_LOGIT, label))
            relative = mean_logit[head] if labels.regions else mean_logit[head] - mean_logit[0]
            assert ((np.abs(stored - relative) < 1e-4) | ~matters).all()
            assert (stored < relative + 1e-4).all()

    counted = mean > 0.01
    folds = [members[np.equal(groups, fold)] for fold in set(groups)]
    between = sum(len(fold) * (fold.mean(axis=0) - mean) ** 2 for fold in folds) / len(members)
    for head, share in enumerate(prediction.between_fold_share().values(), first):
        total = members.var(axis=0)[head][counted[head]].sum()
        if len(folds) == 1:
            assert np.isnan(share)
        elif total > 1e-3:
            assert share == pytest.approx(between[head][counted[head]].sum() / total, abs=1e-4)

    def check_mask(runs, head, p):
        rival = np.delete(p, head, axis=0).max(axis=0) if labels.several_classes else 0.5
        mask = np.zeros(frame.full_shape, bool)
        mask.flat[runs.indices()] = True
        assert mask.sum() == frame.view(mask).sum()
        assert (np.abs(p[head] - rival)[frame.view(mask) != (p[head] > rival)] < 1e-5).all()

    thresholds = [0.5] * len(labels.names)
    with prediction.sparse_members() as reader:
        for index, runs in enumerate(prediction.binarize(thresholds)):
            check_mask(runs, first + index, probability)
            for number, member in enumerate(members):
                check_mask(reader.binarize(number, thresholds)(index), first + index, member)
                stored, p = reader.read(number, index), frame.restore(member[first + index]).ravel()
                assert (np.abs(p[stored.indices] - (stored.steps + 0.5) / 200) < 0.00251).all()
                assert (np.delete(p, stored.indices) < 0.05001).all() and (np.diff(stored.indices) > 0).all()


@pytest.mark.parametrize("seed", range(24))
def test_any_ensemble_equals_the_dense_computation(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    labels = [scheme(5), scheme(1), scheme(4, regions=True), scheme(7)][seed % 4]
    source = (1 if seed % 7 == 6 else int(rng.integers(4, 10)), *rng.integers(8, 15, 2).tolist())
    target = source if seed % 5 == 0 else tuple(max(1, int(size * rng.uniform(0.6, 1.9))) for size in source)
    interpolation = Interpolation(source, target, [None, 0, None, 2][rng.integers(4)])
    axes, crop = tuple(rng.permutation(3).tolist()), tuple((1, 1 + size) for size in target)
    full_shape = tuple(target[axes.index(axis)] + 3 for axis in range(3))
    frame = Reorientation(full_shape, axes, tuple((rng.random(3) < 0.5).tolist()), crop)
    groups = [[0, 0, 1, 1, 1], [0, 1, 2], [0, 0, 0]][rng.integers(3)]
    logits = organ_logits(rng, labels.heads, source, len(groups))
    if seed >= 21:  # an untrained network
        logits = rng.normal(0, 3, logits.shape).astype(np.float32)
    if seed % 3 == 1:
        monkeypatch.setattr("nnunet_unc.uncertainty.workspace.free_memory", lambda: 30_000)
    workspace = (Workspace, TorchWorkspace)[rng.integers(2)](slab_values=int(rng.choice([1500, 2**20])))
    average = "logits" if seed % 3 == 2 else "probabilities"
    prediction = predicted(labels, frame, workspace, logits, interpolation, average, groups)
    check(prediction, frame, resampled(logits, interpolation), average, groups)


@pytest.mark.parametrize("name", ["cuda", "mps", "pretended"])
def test_on_an_accelerator_that_has_room_for_a_part(name, monkeypatch):
    real = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if not real.get(name, True):
        pytest.skip(f"no {name} device")
    interpolation, groups = Interpolation((4, 9, 9), (6, 15, 14)), [0, 0, 1]
    logits, frame = organ_logits(np.random.default_rng(2), 5, interpolation.source, 3), Reorientation((6, 15, 14))
    with nullcontext() if name in real else pretend_cuda(monkeypatch, 2**30):
        workspace = TorchWorkspace(slab_values=2**20, room=20_000, device=torch.device(name) if name in real else CUDA)
        prediction = predicted(scheme(4), frame, workspace, logits, interpolation, groups=groups)
    check(prediction, frame, resampled(logits, interpolation), "probabilities", groups)


@pytest.mark.parametrize("average", ["probabilities", "logits"])
def test_stored_probabilities_with_a_class_that_only_a_later_member_has(average):
    logits = np.full((3, 6, 6, 8, 16), -30, np.float32)
    logits[:, 0, :, :, :8] = logits[:, 1, :, :, 8:] = 0
    logits[2, 4, 1, 2, [2, 13]] = 55  # so high that even the mean of the logits follows it
    logits[:2, 4] = -25
    prediction = Prediction(scheme(5), Reorientation((6, 8, 16)), Workspace(), average, [0, 0, 1])
    for member in logits:
        prediction.add_member([softmax(member.astype(float), axis=0).astype(np.float32)], logits=False)
    check(prediction.finish(), Reorientation((6, 8, 16)), logits.astype(float), average, [0, 0, 1])
    assert prediction.boxed_map("probability", "l5").values.size == 0
    assert prediction.boxed_map("variance", "l4").values.shape == (3, 4, 16)


@pytest.mark.parametrize("average", ["probabilities", "logits"])
def test_maps_that_are_rounded_in_blocks_give_the_same_mask(average):
    interpolation, frame, labels = Interpolation((6, 12, 12), (8, 21, 22)), Reorientation((8, 21, 22)), scheme(5)
    logits = organ_logits(np.random.default_rng(1), 6, interpolation.source, 2)
    logits[:, :, :2] = np.random.default_rng(1).normal(0, 0.003, logits[:, :, :2].shape)  # close calls
    prediction = predicted(labels, frame, Workspace(), logits, interpolation, average)
    rounded = CaseMaps.of(prediction, Grid(frame.shape, np.eye(4), True, Path())).rounded()
    stored = [rounded.boxed_map("probability", label) for label in labels.names]
    np.testing.assert_array_equal(most_probable_class(stored, labels, frame.shape), prediction.segmentation())
    np.testing.assert_array_equal(rounded.most_probable_class(), prediction.segmentation())
    for kind in filter(lambda kind: prediction.has(kind, "l2"), [*MAPS, MEAN_LOGIT]):
        exact, values = prediction.map(kind, "l2"), rounded.boxed_map(kind, "l2").dense()
        is_exempt = values != quantizer_of(kind).round(exact)
        assert (values == exact)[is_exempt].all() and is_exempt.mean() < 0.2
        assert is_exempt.any() == (kind == "probability")


def test_a_class_that_shows_only_between_two_source_voxels():
    """It is 30 below the winner in every source voxel, and equal to both neighbours' winners half way between them."""
    logits = np.full((2, 6, 3, 4, 8), -70, np.float32)
    logits[:, 1, ..., :4] = logits[:, 2, ..., 4:] = 0
    logits[:, 3] = -30
    interpolation, frame = Interpolation((3, 4, 8), (3, 4, 15)), Reorientation((3, 4, 15))
    prediction = predicted(scheme(5), frame, Workspace(), logits, interpolation, groups=[0, 1])
    assert prediction.probability("l3").max() > 0.9
    check(prediction, frame, resampled(logits, interpolation), "probabilities", [0, 1])


def test_many_classes_that_are_negligible_only_one_by_one():
    logits, frame = np.full((2, 40, 3, 4, 4), np.log(5e-8), np.float32), Reorientation((3, 4, 4))
    logits[:, 0] = 0
    prediction = predicted(scheme(39), frame, Workspace(), logits, Interpolation(frame.shape, frame.shape))
    np.testing.assert_allclose(prediction.entropy(), entr(softmax(logits[0].astype(float), 0)).sum(0), rtol=0.01)


def test_400_members_of_a_small_case(monkeypatch):
    monkeypatch.undo()
    logits, frame = (
        np.random.default_rng(0).normal(0, 2, (400, 2, 1, 3, 4)).astype(np.float32),
        Reorientation((1, 3, 4)),
    )
    groups = np.arange(400) // 80
    prediction = predicted(
        scheme(1), frame, Workspace(), logits, Interpolation(frame.shape, frame.shape), groups=groups.tolist()
    )
    check(prediction, frame, logits.astype(float), "probabilities", groups)
    prediction.variance().fill(7)
    assert prediction.variance().max() < 1


def test_a_network_on_a_finer_scan_gives_the_same_in_blocks_and_whole(tmp_path, monkeypatch):
    model = fakes.make_model(tmp_path, fakes.plans_json(transpose=(2, 0, 1)), fakes.dataset_json(fakes.CLASSES))
    ensemble = nnunet_unc.Ensemble(model, precision="fp32", device="cpu", mirror=False)
    image = np.pad(100 + 20 * fakes.noise(), 2)[None]
    in_blocks = ensemble.predict_array(image, (0.7, 0.5, 0.8))
    monkeypatch.setattr(blocks, "_SMALL_VALUES", 2**30)
    whole = ensemble.predict_array(image, (0.7, 0.5, 0.8))
    for kind in ("probability", "variance", "mutual_information"):
        np.testing.assert_allclose(in_blocks.map(kind, "tumour"), whole.map(kind, "tumour"), atol=1e-5)


def test_a_store_takes_a_third_of_the_free_memory_and_reuses_its_file(tmp_path, monkeypatch):
    store, arrays = SpillStore(Workspace(tmp_path)), np.random.default_rng(0).random((5, 25, 5))
    monkeypatch.setattr("nnunet_unc.uncertainty.workspace.free_memory", lambda: 6100)
    for number, values in enumerate(arrays):
        store.put(number, values)
    assert [np.shares_memory(store.read(n, slice(None)), arrays) for n in range(5)] == [True, True, False, False, False]
    for number in [4, 0, 2, 3] * 3:
        store.put(number, store.pop(number) + 1)
    np.testing.assert_allclose([store.read(n, slice(3, 7)) for n in (2, 4)], arrays[[2, 4], 3:7] + 3)
    assert store._file_bytes == 3000

    monkeypatch.setattr("nnunet_unc.uncertainty.workspace.free_memory", lambda: 0)  # another process has taken it
    store.put("large", np.zeros(_BYTES_BETWEEN_LOOKS, np.uint8))
    store.put(1, store.pop(1))
    assert not np.shares_memory(store.read(1, slice(None)), arrays)


@pytest.mark.parametrize(
    ("line", "root", "files", "unlimited"),
    [
        ("0::/slurm/job/step", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        ("4:memory:/slurm/job/step", "memory",
         ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"), 2**63),
    ],
)  # fmt: skip
def test_the_limit_of_a_job_above_the_process_counts(line, root, files, unlimited, tmp_path, monkeypatch):
    (tmp_path / "membership").write_text(f"2:cpu:/\n{line}\n")
    for name, limit in (("slurm/job/step", unlimited), ("slurm/job", 9000)):
        folder = tmp_path / root / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / files[0]).write_text(f"{limit}\n")
        (folder / files[1]).write_text("7000\n")
        (folder / "memory.stat").write_text(f"anon 6500\n{files[2]} 500\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.free_memory() == 2500
