"""Models as users download them, and the true cause when one cannot be used."""

import os
import shutil
import zipfile
from pathlib import Path

import fakes
import numpy as np
import pytest

import nnunet_unc
from nnunet_unc import UserError

STORED = Path(__file__).parents[1] / "stored" / "format1"
IMAGE = 100 + 20 * fakes.noise((8, 16, 16))[None]
TRAINER = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class TheirTrainer(nnUNetTrainer):
    @staticmethod
    def build_network_architecture({}, enable_deep_supervision=True):
        raise RuntimeError("needs a GPU")
"""


def load(models, **options):
    return nnunet_unc.Ensemble(models, device="cpu", precision="fp32", **options)


def test_what_nnunet_exports_works_from_any_of_its_folders(tmp_path, monkeypatch):
    from nnunetv2.model_sharing.model_export import export_pretrained_model

    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    model = fakes.make_model(tmp_path / "results/Dataset001_Test/nnUNetTrainer__nnUNetPlans__net")
    (model / "dataset_fingerprint.json").write_text("{}")
    for fold in model.glob("fold_*"):
        (fold / "progress.png").touch()
        (fold / "validation").mkdir()
        (fold / "validation/summary.json").write_text("{}")
    export_pretrained_model("Dataset001_Test", str(archive := tmp_path / "model.zip"), ("net",), folds=(0, 1))
    with zipfile.ZipFile(archive) as file:
        file.extractall(download := tmp_path / "download")
    inner = download / "Dataset001_Test" / model.name
    for paths in (download, inner.parent, inner, [inner / "fold_1", inner / "fold_0"]):
        assert load(paths).fingerprint == load(model).fingerprint
    assert load(inner / "fold_1").fingerprint == load(model, folds=[1]).fingerprint

    shutil.copytree(inner, inner.with_name("nnUNetTrainer__nnUNetPlans__2d"))
    for paths, options, message in (
        (archive, {}, "Unpack it"),
        (inner / "fold_0/checkpoint_final.pth", {}, "fold_0 -chk checkpoint_final.pth"),
        (inner / "fold_0", {"folds": [1]}, "none of the folds that -f names"),
        ([inner / "fold_0"] * 2, {}, "given twice"),
        (download, {}, "several models.*__2d, .*__net"),
    ):
        with pytest.raises(UserError, match=message):
            load(paths, **options)


def test_a_folder_with_a_latin_1_name(tmp_path):
    model = fakes.make_model(tmp_path / "model", folds=[0])
    assert load(model).fingerprint == load(model.rename(tmp_path / os.fsdecode(b"mod\xe8le"))).fingerprint


def test_a_model_with_only_its_best_checkpoint_is_told_the_flag(tmp_path):
    model = fakes.make_model(tmp_path / "model", folds=[0])
    (model / "fold_0/checkpoint_final.pth").rename(blob := tmp_path / "0123abcd")
    (model / "fold_0/checkpoint_best.pth").symlink_to(blob)  # as in Hugging Face's cache
    with pytest.raises(UserError, match=r"pass -chk checkpoint_best\.pth"):
        load(model)
    assert len(load(model, checkpoint="checkpoint_best.pth").members) == 8  # its mirrors


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "'TheirTrainer', which is not installed"),
        ("import a_missing_package", r"importing \S+their_trainer.py failed .*a_missing_package"),
        ("def (", r"importing \S+their_trainer.py failed \(SyntaxError"),
        (TRAINER.format("plans_manager, dataset_json, configuration_manager, inputs"), "before 2024"),
        (TRAINER.format("plans_manager, configuration_manager, inputs, outputs"), "failed to build.*needs a GPU"),
    ],
    ids=["missing", "import", "syntax", "old signature", "error"],
)
def test_a_trainer_that_cannot_be_used_is_named_as_the_cause(source, cause, tmp_path, monkeypatch, capsys):
    model = fakes.make_model(tmp_path / "model", folds=[0], trainer="TheirTrainer")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/their_trainer.py").write_text(source)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "code"))
    with pytest.raises(UserError, match=f"{cause}.*--network-from-plans") as raised:
        load(model)
    assert "plans.json" not in str(raised.value) and not capsys.readouterr().out
    assert load(model, network_from_plans=True).settings["network_from_plans"]


def test_the_network_from_the_plans_takes_its_mirrors_from_the_checkpoint_and_must_fit(tmp_path, cli):
    stock = fakes.make_model(tmp_path / "stock", folds=[0])
    foreign = fakes.make_model(tmp_path / "foreign", folds=[0], trainer="TheirTrainerNoMirroring")
    checkpoint = foreign / "fold_0/checkpoint_final.pth"
    fakes.edit_checkpoint(checkpoint, lambda content: content.update(inference_allowed_mirroring_axes=None))
    np.testing.assert_array_equal(
        load(foreign, network_from_plans=True).predict_array(IMAGE, (1, 1, 1)).probability(),
        load(stock, mirror=False).predict_array(IMAGE, (1, 1, 1)).probability(),
    )

    def add_a_layer(content):
        content["network_weights"]["attention.weight"] = next(iter(content["network_weights"].values()))

    fakes.edit_checkpoint(checkpoint, add_a_layer)
    images = fakes.make_images(tmp_path / "in", "a")
    printed = cli("predict", "-m", foreign, "-i", images, "-o", tmp_path / "out", "--network-from-plans", status=2)
    assert "attention.weight" in printed and "TheirTrainerNoMirroring builds another" in printed


def test_an_error_in_the_networks_own_code_is_not_blamed_on_the_plans(tmp_path, monkeypatch):
    model = fakes.make_model(tmp_path / "model", folds=[0])
    monkeypatch.setattr("dynamic_network_architectures.architectures.unet.PlainConvEncoder", None)
    with pytest.raises(UserError, match=r"Building the network \S+PlainConvUNet .*TypeError") as raised:
        load(model)
    assert "plans.json" not in str(raised.value)


def test_folds_with_other_settings_are_refused_but_seeds_and_models_are_not(tmp_path):
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    shutil.copytree(model / "fold_0", model / "fold_1")

    def retrain(**settings):
        for path in (model / "fold_1").iterdir():
            fakes.edit_checkpoint(path, lambda content: content["nnunet_unc"]["settings"].update(settings))

    retrain(seed=7)
    assert len(load(model).members) == 4
    retrain(loss="focal")
    with pytest.raises(UserError, match="fold_1 was trained with other settings than fold_0: loss is focal"):
        load(model)
    assert len(load([model / "fold_1", STORED / "model"]).members) == 4


def test_stock_folds_of_other_plans_are_refused(tmp_path):
    model = fakes.make_model(tmp_path / "model")

    def trained_with(fold, **options):
        path, plans = model / f"fold_{fold}/checkpoint_final.pth", fakes.plans_json(**options)
        fakes.edit_checkpoint(path, lambda content: content["init_args"].update(plans=plans))

    trained_with(0)
    trained_with(1, batch_size=12)
    assert len(load(model).members) == 2
    trained_with(1, spacing=(2, 2, 2))
    with pytest.raises(UserError, match=r"planned spacing is \[2, 2, 2\] against \[1, 1, 1\]"):
        load(model)
