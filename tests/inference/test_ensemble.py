"""An `Ensemble` as a Python object: its identity, its threads, its process, and what it knows of its training."""

import dataclasses
import json
import os
import pickle
import random
import shutil
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fakes
import numpy as np
import pytest
import torch

import nnunet_unc
from nnunet_unc import UserError
from nnunet_unc.calibration.file import ensemble_id
from nnunet_unc.inference import process_settings
from nnunet_unc.inference.out_of_fold import OutOfFold
from nnunet_unc.models.record import CaseListSummary

STORED = Path(__file__).parents[1] / "stored" / "format1"
QUICK = {"device": "cpu", "precision": "fp32", "mirror": False}
SPLITS = [{"train": ["b", "c", "d", "e"], "val": ["a"]}, {"train": ["a", "c", "d", "e"], "val": ["b"]}]


@pytest.fixture(autouse=True)
def no_datasets(monkeypatch):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.delenv(variable, raising=False)


def test_the_stored_calibration_still_belongs_to_its_model():
    ensemble = nnunet_unc.Ensemble(STORED / "model")
    calibration = json.loads((STORED / "calibration.json").read_text())
    assert ensemble_id(ensemble.fingerprint, ensemble.settings) == calibration["ensemble"]


def test_every_option_hashes_as_in_release_0_1(tmp_path):
    """The expected hashes were computed by that release."""
    model = shutil.copytree(STORED / "model", tmp_path / "model")

    def identity(**options):
        ensemble = nnunet_unc.Ensemble(model, **options)
        return ensemble_id(ensemble.fingerprint, ensemble.settings)[:16]

    def with_dropout(plans):
        for configuration in plans["configurations"].values():
            arguments = configuration.get("architecture", {}).get("arch_kwargs", {})
            arguments.update(nonlin="torch.nn.Dropout", nonlin_kwargs={"p": 0.1})

    assert identity(precision="fp32", reorient=False, network_from_plans=True, tune_process=True) == "198f25a1798bb706"
    stored = nnunet_unc.Ensemble(model, step_size=1)
    assert ensemble_id(stored.fingerprint, stored.settings | {"fast": True})[:16] == "3ef6dc01f32c8879"
    assert identity(mirror=False, average="logits", seed=3, bias_corrected=True) == "6d81acc18ae5cad4"
    assert identity(checkpoint="checkpoint_final.pth", step_size=1.0) == "5eb5025d24ee3e41"
    fakes.edit_json(model / "plans.json", with_dropout)
    assert (identity(samples=3, seed=5), identity(samples=0, seed=5)) == ("78d0d4329c31edc5", "8e01ad6cf0577266")
    bias = {"bias_correction": {"channels": [0]}}
    fakes.edit_json(model / "dataset.json", lambda dataset: dataset.update(nnunet_unc=bias))
    assert (identity(), identity(bias_corrected=True)) == ("2e32259fb16e6a60", "a7d9fb25df46b6ec")


def test_options_are_frozen_and_reach_every_copy():
    folds = [0]
    options = nnunet_unc.EnsembleOptions(folds=folds, step_size=0.7)
    folds.append(1)
    ensemble = nnunet_unc.Ensemble(STORED / "model", options, device="cpu", tune_process=True)
    expected = nnunet_unc.EnsembleOptions(folds=[0], step_size=0.7, device="cpu", tune_process=True)
    assert ensemble.options == ensemble.on("cpu").options == pickle.loads(pickle.dumps(ensemble)).options == expected
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.mirror = False
    with pytest.raises(TypeError, match="miror"):
        nnunet_unc.Ensemble(STORED / "model", miror=False)


def process_state():
    return {
        "generators": pickle.dumps((torch.get_rng_state().tolist(), np.random.get_state(), random.getstate())),  # noqa: NPY002
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
        "path": list(sys.path),
        "stdout": sys.stdout,
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark),
        "allowed in checkpoints": set(torch.serialization.get_safe_globals()),
    }


def test_only_the_command_tunes_the_process(tmp_path, monkeypatch, capsys, cli):
    model, images = fakes.make_model(tmp_path / "model", folds=[0]), fakes.make_images(tmp_path / "in", "a")
    monkeypatch.setattr(process_settings, "ctypes", library := mock.Mock())
    monkeypatch.setattr(process_settings.platform, "libc_ver", lambda: ("glibc", ""))
    nnunet_unc.predict(nnunet_unc.Ensemble(model, **QUICK), images, tmp_path / "for the imports")
    with torch.serialization.safe_globals([np.dtype]):
        before = process_state()
        nnunet_unc.predict(nnunet_unc.Ensemble(model, **QUICK), images, tmp_path / "library")
        assert process_state() == before
    assert not library.mock_calls and not capsys.readouterr().out
    cli("predict", "-m", model, "-i", images, "-o", tmp_path / "command", "-device", "cpu", "--disable_tta")
    assert library.CDLL().mallopt.called


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], (3, 3)), (["-np", 1], (0, 0)), (["-np", 4], (2, 1)), (["-np", 1, "-nps", 2], (0, 2)), (["-npp", 0], (0, 3))],
)
def test_np_counts_the_cases_at_once(flags, expected, tmp_path, monkeypatch, cli):
    monkeypatch.setattr("nnunet_unc.workflows.predict.predict", predict := mock.Mock())
    cli("predict", "-m", STORED / "model", "-i", STORED / "images", "-o", tmp_path / "out", *flags)
    assert (predict.call_args.kwargs["read_workers"], predict.call_args.kwargs["write_workers"]) == expected


def test_two_threads_end_with_what_one_would_have_made(tmp_path):
    """The first thread stops in its first member and gives the second the chance to swap the weights."""
    ensemble = nnunet_unc.Ensemble(fakes.make_model(tmp_path / "model"), **QUICK)
    (path,) = fakes.make_images(tmp_path / "in", "a", shape=(20, 48, 48)).iterdir()
    case = ensemble.prepare([path], None)
    expected = ensemble.run(case).variance()
    first_started, second_finished = threading.Event(), threading.Event()

    def pause(done, total):
        if not first_started.is_set():
            first_started.set()
            second_finished.wait(0.5)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ensemble.run, case, progress=pause)
        first_started.wait(60)
        second = ensemble.run(case)
        second_finished.set()
    np.testing.assert_array_equal(first.result().variance(), expected)
    np.testing.assert_array_equal(second.variance(), expected)


def trained_on(model, cases, splits_file=None, **options):
    """For each member, the answer for each case."""
    ensemble = nnunet_unc.Ensemble(model, **QUICK, **options)
    return [[ensemble.was_trained_on(case, [member], splits_file) for case in cases] for member in ensemble.members]


def write_splits(folder, splits=SPLITS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "splits_final.json").write_text(json.dumps(splits))
    return folder / "splits_final.json"


def validate(model, fold, cases):
    for case in cases:
        fakes.save(model / f"fold_{fold}/validation/{case}.nii.gz", np.zeros((2, 2, 2), np.uint8))


def test_training_cases_from_the_splits(tmp_path, monkeypatch):
    model = fakes.make_model(tmp_path / "model", folds=(0, 1, "all"))
    assert trained_on(model, "az") == [[None, None]] * 2
    splits_file = write_splits(tmp_path / "Dataset001_Test")
    expected = [[False, True, True, False], [True, False, True, False]]
    assert trained_on(model, "abcz", splits_file) == expected
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
    assert trained_on(model, "abcz") == expected
    assert trained_on(model, "abcz", folds=["all"]) == [[True, True, True, False]]
    ensemble = nnunet_unc.Ensemble(model, **QUICK)
    assert ensemble.was_trained_on("a", ensemble.members) is True
    assert OutOfFold(ensemble.members, None).unseen_by("b") == [ensemble.members[1]]


def test_training_cases_from_the_validation_folders(tmp_path):
    model = fakes.make_model(tmp_path / "model")
    validate(model, 0, "ab")
    assert trained_on(model, "acz") == [[False, None, None], [True, None, None]]
    (model / "fold_1/validation").mkdir()  # as nnUNetv2_export_model_to_zip leaves it
    rows = [{"prediction_file": name} for name in ("/x/c.nii.gz", "/x/d.nii.gz", "C:\\x\\e.nii.gz")]
    (model / "fold_1/validation/summary.json").write_text(json.dumps({"metric_per_case": rows}))
    assert trained_on(model, "aez") == [[False, True, False], [True, False, False]]


def test_a_renamed_fold_keeps_its_training_cases(tmp_path):
    model, splits_file = fakes.make_model(tmp_path / "model", folds=[1]), write_splits(tmp_path)
    validate(model, 1, "b")
    (model / "fold_1").rename(model / "fold_0")
    assert trained_on(model, "ab") == [[None, False]]
    assert trained_on(model, "ab", splits_file) == [[True, False]]


def test_splits_that_the_validation_contradicts_are_not_believed(tmp_path, monkeypatch):
    model, splits_file = fakes.make_model(tmp_path / "model"), write_splits(tmp_path / "Dataset001_Test")
    validate(model, 0, "c")
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
    assert trained_on(model, "ac") == [[None, False], [None, True]]
    with pytest.raises(UserError, match="fold_0 was validated on other cases"):
        trained_on(model, "a", splits_file)


def test_damaged_files_that_the_user_did_not_name_leave_the_cases_unknown(tmp_path, monkeypatch):
    model, splits_file = fakes.make_model(tmp_path / "model", folds=[0]), write_splits(tmp_path / "Dataset001_Test")
    (model / "fold_0/validation").mkdir()
    for path in (splits_file, model / "fold_0/validation/summary.json"):
        path.write_text('[{"train": ')
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
    assert trained_on(model, "a") == [[None]]
    with pytest.raises(UserError, match="Cannot read"):
        trained_on(model, "a", splits_file)


@pytest.mark.parametrize("stored", ["format1", "format2"])
def test_the_names_in_checkpoints_of_earlier_formats_count(stored, tmp_path):
    model = STORED.parent / stored / "model"
    record = torch.load(model / "fold_0/checkpoint_epoch_0008.pth", weights_only=True)["nnunet_unc"]
    cases = [record["training_cases"][0], record["validation_cases"][0], "z"]
    assert trained_on(model, cases, write_splits(tmp_path)) == [[True, False, False]] * 2


NAMES = [f"case{number:02d}" for number in range(25)]
ASKED = ["case00", "case05", "z"]  # the stored model of format 3 holds out the first five of its cases


@pytest.fixture
def published(tmp_path):
    """The stored model of format 3, without its list of cases."""
    ignore = shutil.ignore_patterns("training_cases.json")
    return shutil.copytree(STORED.parent / "checkpoint_format3", tmp_path / "model", ignore=ignore)


def test_the_stored_checkpoint_of_format_3():
    model = STORED.parent / "checkpoint_format3"
    assert trained_on(model, ASKED) == [[False, True, False]]
    assert not any(b"case0" in path.read_bytes() for path in model.glob("fold_0/*.pth"))
    prediction = nnunet_unc.Ensemble(model, **QUICK).predict_files(STORED / "images/s0_0000.nii.gz")
    assert np.isfinite(prediction.probability()).all()


def test_a_published_fold_believes_only_the_splits_that_it_was_trained_with(published, tmp_path, monkeypatch, caplog):
    assert trained_on(published, ASKED) == [[None, None, None]]
    splits_file = write_splits(tmp_path / "Dataset001_Test", [{"train": NAMES[:4:-1], "val": NAMES[:5]}])
    assert trained_on(published, ASKED, splits_file) == [[False, True, False]]
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
    assert trained_on(published, ASKED) == [[False, True, False]]

    write_splits(splits_file.parent, [{"train": NAMES[:20], "val": NAMES[20:]}])
    assert trained_on(published, [*ASKED, "case24"]) == [[None] * 4]
    assert "is not used" in caplog.text
    with pytest.raises(UserError, match=r"0004.pth was trained on other cases than \S+splits_final.json"):
        trained_on(published, ASKED, splits_file)


def test_a_published_fold_believes_only_the_validation_folders_that_fit_it(published):
    validate(published, 0, NAMES[:5])
    assert trained_on(published, ASKED) == [[False, None, None]]
    validate(published, 1, NAMES[5:])
    assert trained_on(published, ASKED, folds=[0]) == [[False, True, False]]
    (published / "fold_0/validation/case00.nii.gz").rename(published / "fold_1/validation/case00.nii.gz")
    (published / "fold_1/validation/case05.nii.gz").rename(published / "fold_0/validation/case05.nii.gz")
    assert trained_on(published, ["case05", "z"], folds=[0]) == [[None, None]]


@pytest.mark.parametrize("change", [{"run_id": "another"}, {"format": 2}, {"training": None}, {"training": NAMES[6:]}])
def test_a_list_of_cases_that_does_not_fit_its_checkpoint_is_not_believed(change, published, caplog):
    path = Path(shutil.copy(STORED.parent / "checkpoint_format3/fold_0/training_cases.json", published / "fold_0"))
    fakes.edit_json(path, lambda content: content.update(change))
    assert trained_on(published, ASKED) == [[None, None, None]]
    assert str(path) in caplog.text


def test_a_short_list_of_cases_is_not_hashed():
    assert CaseListSummary.of(set(NAMES[:19]), "run").model_dump() == {"count": 19, "digest": None}
    assert CaseListSummary.of(set(NAMES), "run") != CaseListSummary.of(set(NAMES), "another run")
