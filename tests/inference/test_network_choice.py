"""The optimised network is used only where it matches the untouched one and is no slower."""

import json
import time

import fakes
import numpy as np
import pytest
import torch

import nnunet_unc
from nnunet_unc.inference.optimization import ChannelsLastInstanceNorm

EXACT = {"precision": "fp32", "device": "cpu", "mirror": False}
IMAGE = fakes.noise((8, 16, 24))[None]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fakes.make_model(tmp_path_factory.mktemp("choice"))


def variance_and_network(model, **options):
    ensemble = nnunet_unc.Ensemble(model, **EXACT | options)
    return ensemble.predict_array(IMAGE, (1, 1, 1)).variance(), ensemble.network


def fail(*_):
    raise RuntimeError("no kernel for this layout")


FAULTS = {
    "differed": lambda output: output * 1.02,
    "differed by nan": lambda output: output * torch.nan,
    "no kernel for this layout": fail,
    "times as long": lambda output: time.sleep(0.08) or output,
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_faulty_optimised_network_gives_way_to_the_untouched_one(reason, model, monkeypatch, caplog):
    expected, asked_for = variance_and_network(model, plain_network=True)
    forward = ChannelsLastInstanceNorm.forward
    monkeypatch.setattr(ChannelsLastInstanceNorm, "forward", lambda *call: FAULTS[reason](forward(*call)))
    found, network = variance_and_network(model)
    assert asked_for == "plain" and network.startswith("plain, since") and reason in network and reason in caplog.text
    np.testing.assert_array_equal(found, expected)


def test_so_does_one_that_cannot_be_built(model, monkeypatch):
    monkeypatch.setattr("nnunet_unc.inference.network.optimize_for_inference", fail)
    found, network = variance_and_network(model)
    assert "no kernel" in network
    np.testing.assert_array_equal(found, variance_and_network(model, plain_network=True)[0])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_rounding_is_no_fault(precision, model):
    found, network = variance_and_network(model, precision=precision)
    assert network == "optimized"
    expected, _ = variance_and_network(model, plain_network=True)
    np.testing.assert_allclose(found, expected, atol=1e-5 if precision == "fp32" else 0.03)


def test_the_result_records_the_network(model, tmp_path, cli):
    predict = ["predict", "-m", model, "-i", fakes.make_images(tmp_path / "in", "a"), "--disable_tta", "-o"]
    for network, flags in (("optimized", []), ("plain", ["--plain-network"])):
        cli(*predict, tmp_path / network, *flags)
        assert json.loads((tmp_path / network / "run.json").read_text())["network"] == network


def test_one_compilation_serves_every_member(model, monkeypatch):
    graphs, compile_ = [], torch.compile
    expected, _ = variance_and_network(model)
    monkeypatch.setenv("nnUNet_compile", "true")
    monkeypatch.setattr(torch, "compile", lambda m, **k: compile_(m, backend=lambda g, _: graphs.append(g) or g, **k))
    np.testing.assert_allclose(variance_and_network(model)[0], expected, atol=1e-6)
    assert len(graphs) == 1
