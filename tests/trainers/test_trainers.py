"""The trainers through stock nnU-Net's own commands."""

import json

import fakes
import numpy as np
import pytest
import torch
import training
from training import TINY, stopping_after, train, weights

import nnunet_unc
from nnunet_unc import UserError
from nnunet_unc.settings import TRAINERS

SAMPLING = "nnUNetTrainerCheckpointSampling"
SMALL = {"features": [4, 8, 8], "patch_size": 16, "batch_size": 2, "warmup_iterations": 3}
SHORT = {
    SAMPLING: {"snapshots": 3},
    "nnUNetTrainerCyclicSampling": {"cycles": 2, "snapshots": 1},
    "nnUNetTrainerSmallLesion": SMALL,
    "nnUNetTrainerSmallLesionDropout": SMALL,
}


@pytest.fixture
def root(tmp_path, monkeypatch, request):
    for name, value in training.prepare(tmp_path, **getattr(request, "param", {})).items():
        monkeypatch.setenv(name, value)
    return tmp_path


def configure(root, trainer=SAMPLING, name="quick", **settings):
    nnunet_unc.configure(
        1, "net", name, {**TINY, **SHORT.get(trainer, {}), **settings}, trainer=trainer, overwrite=True
    )
    return root / "res" / "Dataset001_Test" / f"{trainer}__nnUNetPlans__{name}" / "fold_0"


def snapshots(fold):
    return sorted(int(path.stem[-4:]) for path in fold.glob("checkpoint_epoch_*"))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_train_stop_continue_validate_and_predict(trainer, root, cli):
    fold = configure(root, trainer)
    with stopping_after(2):
        train(trainer, "quick")
    model = ["-d", 1, "-c", "quick", "-tr", trainer, "-i", root / "images", "-f", 0, "--disable_tta"]
    assert "unfinished" in cli("predict", *model, "-o", root / "ours", status=2)
    train(trainer, "quick", "--c", validate=True)
    assert (fold / "validation" / "summary.json").is_file()
    assert snapshots(fold) == {SAMPLING: [2, 3, 4], "nnUNetTrainerCyclicSampling": [2, 4]}.get(trainer, [])
    assert np.isfinite(torch.load(fold / "checkpoint_final.pth", weights_only=False)["logging"]["train_losses"]).all()

    members = 10 if "Dropout" in trainer else len(snapshots(fold)) or 1
    assert f"{members} member(s) on" in cli("predict", *model, "-o", root / "ours")
    checkpoint = ["-chk", "checkpoint_epoch_0002.pth" if snapshots(fold) else "checkpoint_final.pth"]
    training.stock_predict(*model, "-o", root / "stock", "--save_probabilities", *checkpoint)
    cli("predict", *model, "-o", root / "single", "--samples", 0, "--precision", "fp32", *checkpoint)
    difference = (
        fakes.load(root / "single/probability/lesion/case0.nii.gz")
        - np.load(root / "stock/case0.npz")["probabilities"][1]
    )
    assert np.abs(difference)[2:-2, 3:-3, 3:-3].max() < 0.005


def test_the_defaults_are_stock_training(root):
    """With the same batches and first weights, our trainer and nnU-Net's end with the same network."""
    from nnunetv2.run.run_training import get_trainer_from_args

    configure(root)
    ours = get_trainer_from_args("1", "net", 0, SAMPLING, device=torch.device("cpu"))
    assert (ours.num_epochs, ours.num_iterations_per_epoch, ours.settings.snapshots) == (200, 250, 10)
    fakes.edit_json(
        root / "pre/Dataset001_Test/nnUNetPlans.json",
        lambda p: p["configurations"].update(net=fakes.configuration(stages=3)),
    )
    ends = []
    for name in ("nnUNetTrainer", SAMPLING):
        trainer = get_trainer_from_args("1", "quick", 0, name, device=torch.device("cpu"))
        trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = TINY.values()
        trainer.logger.plot_progress_png = lambda folder: None
        trainer.do_split()
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        trainer.run_training()
        ends.append(weights(f"{trainer.output_folder}/checkpoint_final.pth"))
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(
    "settings", [{}, {"dropout": 0.2, "loss": "dice_focal", "schedule": "plateau", "warmup_iterations": 5}]
)
def test_a_continued_run_equals_an_unbroken_one(settings, root, monkeypatch):
    settings = {"epochs": 12, "snapshots": 10, "seed": 3, **settings}
    whole, broken = configure(root, name="whole", **settings), configure(root, name="broken", **settings)
    train(SAMPLING, "whole")
    with stopping_after(7):
        train(SAMPLING, "broken")
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    train(SAMPLING, "broken", "--c")
    train(SAMPLING, "broken", "--c")  # a finished run stays as it is
    assert snapshots(broken) == list(range(3, 13))
    for path in whole.glob("checkpoint_[ef]*"):
        torch.testing.assert_close(weights(broken / path.name), weights(path))
    rates = [
        torch.load(fold / "checkpoint_final.pth", weights_only=False)["logging"]["lrs"] for fold in (whole, broken)
    ]
    assert rates[0] == rates[1]
    assert len(nnunet_unc.Ensemble(broken.parent, samples=0).members) == 10
    snapshot = torch.load(broken / "checkpoint_epoch_0012.pth", weights_only=True)
    assert "optimizer_state" not in snapshot and snapshot["nnunet_unc"]["training"]["count"] == 4


def test_a_restart_never_mixes_runs(root):
    fold = configure(root)
    train(SAMPLING, "quick")
    first = (fold / "checkpoint_epoch_0004.pth").read_bytes()
    with stopping_after(2):
        train(SAMPLING, "quick")
    assert snapshots(fold) == [2] and not (fold / "checkpoint_final.pth").exists()
    assert (fold / "earlier_run_1" / "checkpoint_epoch_0004.pth").read_bytes() == first
    train(SAMPLING, "quick", "--c")
    (fold / "checkpoint_epoch_0004.pth").write_bytes(first)
    with pytest.raises(UserError, match="different training runs"):
        nnunet_unc.Ensemble(fold.parent)
    (fold / "checkpoint_epoch_0004.pth").unlink()
    with pytest.raises(UserError, match="2 of its 3 snapshots"):
        nnunet_unc.Ensemble(fold.parent)
    for path in fold.glob("checkpoint_epoch_*.pth"):  # as in nnU-Net's export
        path.unlink()
    with pytest.raises(UserError, match=r"none of its 3 snapshots.*export_model_to_zip.*-chk checkpoint_final\.pth"):
        nnunet_unc.Ensemble(fold.parent)
    assert nnunet_unc.Ensemble(fold.parent, checkpoint="checkpoint_final.pth", device="cpu").members


def test_only_the_runs_own_snapshots_are_deleted(root):
    fold = configure(root, snapshots=2)
    with stopping_after(2):
        train(SAMPLING, "quick")
    users_files = {
        "checkpoint_epoch_0001.pth": (fold / "checkpoint_best.pth").read_bytes(),  # a copy from this very run
        "checkpoint_epoch_0004.pth": b"where a snapshot will be written",
        "checkpoint_epoch_9999.pth": b"no checkpoint",
        ".download.partial": b"not ours",
    }
    for name, content in users_files.items():
        (fold / name).write_bytes(content)
    (left_by_a_kill := fold / f".{'a' * 32}.partial").touch()
    train(SAMPLING, "quick", "--c")
    assert snapshots(fold) == [3, 4] and not left_by_a_kill.exists()
    for name, content in users_files.items():
        assert content in [path.read_bytes() for path in fold.rglob(name)]


def test_the_record_keeps_the_orientation_and_tells_folds_apart(root, monkeypatch, capsys):
    fold = configure(root, epochs=1, snapshots=0)
    train(SAMPLING, "quick")
    configure(root, epochs=1, snapshots=0, loss="focal")
    train(SAMPLING, "quick", fold=1)
    assert "other folds were trained with another loss" in capsys.readouterr().out
    with pytest.raises(UserError, match="loss is focal against dice_ce"):
        nnunet_unc.Ensemble(fold.parent)
    assert torch.load(fold / "checkpoint_final.pth", weights_only=False)["nnunet_unc"]["format"] == 3

    monkeypatch.delenv("nnUNet_preprocessed")
    ensemble, image = nnunet_unc.Ensemble(fold, mirror=False), root / "images/case0_0000.nii.gz"
    expected = ensemble.predict_files(image).probability()
    fakes.reorient(image, [(2, 1), (1, 1), (0, 1)])
    np.testing.assert_array_equal(ensemble.predict_files(image).probability().T, expected)


def test_a_failed_write_leaves_no_half_snapshot(root, monkeypatch):
    fold, save = configure(root), torch.save

    def filling(content, file):
        if content.get("current_epoch") == 3 and hasattr(file, "name"):
            file.write(b"half")
            raise OSError("No space left on device")
        save(content, file)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", filling)
        train(SAMPLING, "quick")
    assert snapshots(fold) == [2]
    train(SAMPLING, "quick", "--c")
    assert len(nnunet_unc.Ensemble(fold.parent).members) == 3


def test_changed_settings_are_refused(root):
    configure(root)
    with stopping_after(2):
        train(SAMPLING, "quick")
    configure(root, epochs=6)
    with pytest.raises(SystemExit, match=r"epochs=4 \(now 6\)"):
        train(SAMPLING, "quick", "--c")
    configure(root, features=[4, 4])
    with pytest.raises(SystemExit, match="another architecture"):
        train(SAMPLING, "quick", fold=1)
    fakes.edit_json(
        root / "pre/Dataset001_Test/nnUNetPlans.json",
        lambda p: p["configurations"]["quick"]["nnunet_unc"].update(epoch=3),
    )
    with pytest.raises(SystemExit, match="no setting 'epoch'"):
        train(SAMPLING, "quick")


@pytest.mark.slow
def test_ddp_ranks_with_compile_stop_together_on_the_best_epoch(root):
    fold = configure(root, epochs=6, snapshots=2, keep="best", early_stop_patience=2, seed=0, lesion_patch_share=0.8)
    torch.multiprocessing.spawn(training.ddp_rank, (root / "rendezvous", "quick"), nprocs=2)
    assert snapshots(fold) == [2, 3]
    for rank in (0, 1):
        epochs, state = torch.load(root / f"rank{rank}.pth")
        assert epochs == 5
        torch.testing.assert_close(state, weights(fold / "checkpoint_epoch_0003.pth"))
        torch.testing.assert_close(state, weights(fold / "checkpoint_final.pth"))
    assert [member.checkpoint.epoch for member in nnunet_unc.Ensemble(fold.parent).members] == [2, 3]


@pytest.mark.parametrize(
    "root",
    [
        {"labels": {**fakes.REGIONS, "ignore": 4}, "residual": True, "use_mask_for_norm": [True]},
        {"labels": {**fakes.CLASSES, "ignore": 3}, "patch": (16, 16), "spacing": (1, 1)},
        {"spacing": (3, 1, 1)},
    ],
    indirect=True,
)
def test_the_small_lesion_recipe_on_other_plans(root):
    trainer = "nnUNetTrainerSmallLesionDropout"
    fold = configure(
        root, trainer, epochs=2, iterations_per_epoch=12, dropout_kind="channel", loss="dice_focal", snapshots=1
    )
    train(trainer, "quick")
    assert np.isfinite(torch.load(fold / "checkpoint_final.pth", weights_only=False)["logging"]["train_losses"]).all()
    prediction = nnunet_unc.Ensemble(fold.parent, samples=3).predict_files(root / "images/case0_0000.nii.gz")
    assert prediction.variance(prediction.labels.names[0]).max() > 0


@pytest.mark.parametrize("root", [{}, {"residual": True}], indirect=True)
def test_mc_dropout(root, monkeypatch):
    from nnunet_unc.inference import network

    stock = fakes.make_model(root / "stock", json.loads((root / "pre/Dataset001_Test/nnUNetPlans.json").read_text()))
    trainer = "nnUNetTrainerDropout"
    fold = configure(root, trainer, epochs=1, learning_rate=1e-9)
    train(trainer, "quick", "-pretrained_weights", str(stock / "fold_0" / "checkpoint_final.pth"))
    theirs, ours = (
        torch.load(f / "checkpoint_final.pth", weights_only=False)["network_weights"] for f in (stock / "fold_0", fold)
    )
    assert list(ours) == list(theirs)
    torch.testing.assert_close(next(iter(ours.values())), next(iter(theirs.values())))

    def variances(cases, seed=0):
        ensemble = nnunet_unc.Ensemble(fold.parent, seed=seed, samples=4, precision="fp32", mirror=False)
        return {case: ensemble.predict_files(root / f"images/case{case}_0000.nii.gz").variance() for case in cases}

    first = variances([0, 1])
    assert first[0].mean() > 1e-5
    np.testing.assert_array_equal(variances([1, 0])[1], first[1])
    assert not np.allclose(variances([1], seed=1)[1], first[1])
    monkeypatch.setattr(network, "_CPU_BATCH_VOXELS", 1)
    np.testing.assert_allclose(variances([1])[1], first[1], atol=1e-6)


def test_a_sample_is_one_network_and_batch_norm_stays_frozen(root):
    trainer = "nnUNetTrainerSmallLesionDropout"
    fold = configure(root, trainer)
    train(trainer, "quick")
    ensemble = nnunet_unc.Ensemble(fold.parent, precision="fp32")
    (network,), tiles = ensemble._engine.networks.values(), torch.randn(3, 1, 16, 16, 16)
    network.load(ensemble.members[3], keep=True)
    before = [tensor.clone() for tensor in network._network._state]
    torch.testing.assert_close(network(tiles)[2:], network(tiles[2:]))
    assert all(map(torch.equal, before, network._network._state))


def test_deep_ensemble(root, cli):
    settings = [f"{key}={value}" for key, value in TINY.items()]
    trainer = "nnUNetTrainerFocal"
    printed = cli("configure", "-d", 1, "-c", "net", "--name", "deep", "-tr", trainer, "--seeds", 2, "--set", *settings)
    assert f"nnUNetv2_train 1 deep_seed1 0 -tr {trainer}" in printed
    predict = ["predict", "-d", 1, "-c", "deep", "-tr", trainer, "-i", root / "images", "--disable_tta", "-o"]
    train(trainer, "deep_seed0")
    assert "lacks" in cli(*predict, root / "out", status=2)
    train(trainer, "deep_seed1")
    assert "2 member(s) on" in cli(*predict, root / "out")
    assert fakes.load(root / "out/variance/lesion/case0.nii.gz").max() > 1e-4

    assert cli(*predict, root / "held_out", "--out-of-fold", status=1).count("Every member was trained on") == 4
    page = nnunet_unc.write_report(root / "out", root / "pre/Dataset001_Test/gt_segmentations", root / "report")
    assert "4 case(s) have the name of a training case" in page.read_text(encoding="utf-8")
