"""An `Ensemble` as a Python object: its identity, its threads, its process, and what it knows of its training."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import fakes
import numpy as np
import pytest

import nnunet_unc
from nnunet_unc import UserError
from nnunet_unc.inference.members import Splits

QUICK = {"device": "cpu", "precision": "fp32", "mirror": False}
IMAGE = 100 + 20 * fakes.noise((8, 16, 24))[None]
SPLITS = [{"train": ["b", "c", "d", "e"], "val": ["a"]}, {"train": ["a", "c", "d", "e"], "val": ["b"]}]


@pytest.fixture(autouse=True)
def no_datasets(monkeypatch):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.delenv(variable, raising=False)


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
    assert Splits(ensemble.members, None).unseen_by("b") == [ensemble.members[1]]


def test_training_cases_from_the_validation_folders(tmp_path):
    model = fakes.make_model(tmp_path / "model")
    validate(model, 0, "ab")
    assert trained_on(model, "acz") == [[False, None, None], [True, None, None]]
    (model / "fold_1/validation").mkdir()  # as nnUNetv2_export_model_to_zip leaves it
    rows = [{"prediction_file": name} for name in ("/x/c.nii.gz", "/x/d.nii.gz", "C:\\x\\e.nii.gz")]
    (model / "fold_1/validation/summary.json").write_text(json.dumps({"metric_per_case": rows}))
    assert trained_on(model, "aez") == [[False, True, False], [True, False, False]]


def test_splits_that_the_validation_contradicts_are_not_believed(tmp_path, monkeypatch):
    model, splits_file = fakes.make_model(tmp_path / "model"), write_splits(tmp_path / "Dataset001_Test")
    validate(model, 0, "c")
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
    assert trained_on(model, "ac") == [[None, False], [None, True]]
    with pytest.raises(UserError, match="fold_0 was validated on other cases"):
        trained_on(model, "a", splits_file)
