"""The accelerator's branches give the CPU's result: on a real device where there is one, and on a pretended one."""

from contextlib import nullcontext

import fakes
import numpy as np
import pytest
import torch
from pretend_cuda import CUDA, pretend_cuda

import nnunet_unc
from nnunet_unc.inference import device as memory
from nnunet_unc.inference import optimization
from nnunet_unc.inference.device import choose_device
from nnunet_unc.inference.network import MemberNetwork
from nnunet_unc.inference.process_settings import process_settings
from nnunet_unc.models.dropout import draw_mask

REAL = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
KINDS = {  # each model's plans, the labels, and the ensemble's options
    "classes": ([{"spacing": (4, 1.2, 0.9)}], fakes.CLASSES, {}),
    "regions, logits, cubic": ([{"spacing": (1.3, 1.2, 0.9), **fakes.CUBIC}], fakes.REGIONS, {"average": "logits"}),
    "2d and transposed": (
        [{"patch": (16, 16), "spacing": (1, 1)}, {"transpose": (2, 0, 1), "spacing": (1, 1, 4)}], fakes.LESION, {}),
    "views": ([{"patch": (8, 32, 32)}], fakes.LESION, {"passes": 7, "mirror": False}),
    "all but the network on the host": ([{"spacing": (4, 1.2, 0.9)}], fakes.CLASSES, {"on_device": False}),
    "half precision": ([{}], fakes.CLASSES, {"precision": "auto"}),
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["cuda", "mps", "pretended", "pretended, full"])
def test_accelerators_equal_the_cpu(name, kind, tmp_path, monkeypatch):
    if not REAL.get(name, True):
        pytest.skip(f"no {name} device")
    monkeypatch.setitem(optimization._SLOWER_SECONDS, "cuda", 60)  # these networks are too small to be timed
    plans, labels, options = KINDS[kind]
    models = [
        fakes.make_model(
            tmp_path / f"m{n}", fakes.plans_json(**own), fakes.dataset_json(labels), snapshots=2, drift=0.0003, seed=n
        )
        for n, own in enumerate(plans)
    ]
    images = fakes.make_images(tmp_path / "in", ["a"], shape=(9, 17, 16))

    def predict(folder, **more):
        mirror = name in REAL  # the pretended device is slow
        ensemble = nnunet_unc.Ensemble(models, **{"precision": "fp32", "mirror": mirror, **options, **more})
        nnunet_unc.predict(ensemble, images, tmp_path / folder, save_probabilities=True)

    predict("cpu", device="cpu", precision="fp32")
    with nullcontext() if name in REAL else pretend_cuda(monkeypatch, 0 if "full" in name else 2**30) as device:
        predict("device", device=name if name in REAL else "cuda")
    assert name in REAL or {"conv3d", "batch_norm"} <= device.used
    tolerance = 1e-2 if kind == "half precision" else 1e-4
    exact = [np.load(tmp_path / run / "a.npz")["probabilities"] for run in ("device", "cpu")]
    np.testing.assert_allclose(*exact, atol=tolerance)
    maps = [path for kind in ("probability", "variance") for path in (tmp_path / "cpu" / kind).rglob("*.nii.gz")]
    for path in maps:
        found = fakes.load(tmp_path / "device" / path.relative_to(tmp_path / "cpu"))
        np.testing.assert_allclose(found, fakes.load(path), atol=tolerance + 1e-3)  # both are rounded
    network = nnunet_unc.open_result(tmp_path / "device").run.network
    assert maps and network == ("plain" if name == "mps" else "optimized")


@pytest.mark.parametrize("name", ["cuda", "mps", "pretended"])
def test_accelerators_draw_the_dropout_masks_of_the_cpu(name, tmp_path, monkeypatch):
    if not REAL.get(name, True):
        pytest.skip(f"no {name} device")
    plans = fakes.plans_json()
    dropout = {"dropout_op": "torch.nn.Dropout", "dropout_op_kwargs": {"p": 0.1}}
    plans["configurations"]["net"]["architecture"]["arch_kwargs"] |= dropout
    model, image = fakes.make_model(tmp_path, plans, folds=[0]), fakes.noise((8, 16, 16))[None]

    def variance(device, **options):
        ensemble = nnunet_unc.Ensemble(model, samples=2, mirror=False, precision="fp32", device=device, **options)
        return ensemble.predict_array(image, (1, 1, 1)).variance()

    expected = variance("cpu", plain_network=True)
    with nullcontext() if name in REAL else pretend_cuda(monkeypatch, 2**30):
        np.testing.assert_allclose(variance(name if name in REAL else "cuda"), expected, atol=1e-5)
    assert expected.max() > 1e-4


def test_dropout_masks_have_the_rate_and_no_pattern():
    masks = [draw_mask((20, 40, 40, 16), 0.3, seed, torch.device("cpu")).numpy() for seed in (1, 2)]
    assert masks[0].mean() == pytest.approx(0.7, abs=0.003)
    for axis in range(4):
        assert abs(np.corrcoef(masks[0].ravel(), np.roll(masks[0], 1, axis).ravel())[0, 1]) < 0.01
        kept_in_line = masks[0].sum(axis)
        assert kept_in_line.var() == pytest.approx(masks[0].shape[axis] * 0.3 * 0.7, rel=0.06)  # as binomials have
    assert abs(np.corrcoef(masks[0].ravel(), masks[1].ravel())[0, 1]) < 0.01


def test_a_gpu_that_torch_cannot_use_is_named_before_any_work(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'NVIDIA RTX A5000, 470.1'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in (None, "cuda"):
        with pytest.raises(nnunet_unc.UserError, match=r"RTX A5000, driver 470\.1.*cannot use it.*-device cpu"):
            choose_device(name)
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(None).type != "cuda"


def test_a_gpu_without_kernels_is_named_too(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(nnunet_unc.UserError, match=r"no kernel image.*Install the torch that fits"):
        choose_device(None)


def test_cudnn_without_an_engine_is_not_called_a_lack_of_memory(tmp_path, monkeypatch):
    def no_engine(*_):
        raise RuntimeError("FIND was unable to find an engine to execute this computation")

    monkeypatch.setattr(MemberNetwork, "__call__", no_engine)
    ensemble = nnunet_unc.Ensemble(fakes.make_model(tmp_path), device="cpu")
    with pytest.raises(nnunet_unc.UserError, match=r"cuDNN cannot run this network.*unable to find an engine"):
        ensemble.predict_array(fakes.noise()[None], (1, 1, 1))


def test_the_pretended_device_is_strict(monkeypatch):
    with pretend_cuda(monkeypatch, 0):
        host = torch.ones(2)
        there = host.to(CUDA)[:] * 2
        assert there.device == CUDA and (there.cpu() + host).numpy().tolist() == [3, 3]
        for mistake in (lambda: there + host, there.numpy, lambda: np.asarray(there)):
            with pytest.raises(RuntimeError, match="on the device"):
                mistake()


@pytest.mark.parametrize("failures", [1, 2, 3])
def test_running_out_of_device_memory_changes_no_result(failures, tmp_path, monkeypatch):
    """The CPU stands in for a device whose memory runs out in the middle of the second member."""
    model, image = fakes.make_model(tmp_path), 100 + 20 * fakes.noise()[None]
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2**30)  # the moments start on the device

    def predict():
        return nnunet_unc.Ensemble(model, precision="fp32", device="cpu").predict_array(image, (1, 1, 1))

    expected, forward, load = predict(), MemberNetwork.__call__, MemberNetwork.load
    state = {"left": failures, "second": False}

    def noting(self, member, **options):
        state["second"] = member.fold_folder.name == "fold_1"
        load(self, member, **options)

    def failing(self, tiles):
        if state["second"] and state["left"]:
            state["left"] -= 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, tiles)

    monkeypatch.setattr(MemberNetwork, "load", noting)
    monkeypatch.setattr(MemberNetwork, "__call__", failing)
    np.testing.assert_allclose(predict().variance(), expected.variance(), atol=1e-6)
    assert state["left"] == 0
    state["left"] = 9
    with pytest.raises(nnunet_unc.UserError, match=r"Even one tile does not fit .*CUDA out of memory"):
        predict()


def cudnn_flags():
    cudnn = torch.backends.cudnn
    return {"benchmark": cudnn.benchmark, "allow_tf32": cudnn.allow_tf32, "deterministic": cudnn.deterministic}


@pytest.mark.parametrize("tune", [False, True])
def test_cudnn_is_tuned_only_on_request_and_keeps_the_callers_flags(tune, tmp_path, monkeypatch):
    model, during = fakes.make_model(tmp_path, folds=[0]), []
    (path,) = fakes.make_images(tmp_path / "in", "a", shape=(8, 16, 16)).iterdir()
    before = {"benchmark": False, "allow_tf32": True, "deterministic": True}
    with torch.backends.cudnn.flags(enabled=True, **before), pretend_cuda(monkeypatch, 2**30):
        ensemble = nnunet_unc.Ensemble(model, precision="fp32", mirror=False, tune_process=tune)
        ensemble.run(ensemble.prepare([path], None), progress=lambda *_: during.append(cudnn_flags()))
        assert during == [{"benchmark": tune, "allow_tf32": False, "deterministic": True}]
        assert cudnn_flags() == before


def test_cudnn_flags_last_until_the_second_device_has_finished():
    before = cudnn_flags()
    first, second = (process_settings(torch.device("cuda", index), "fp32", tune=True) for index in (0, 1))
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    between = cudnn_flags()
    second.__exit__(None, None, None)
    assert between == before | {"benchmark": True, "allow_tf32": False} and cudnn_flags() == before
