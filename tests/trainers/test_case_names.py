"""Checkpoints name no case and no path, and a fold still knows which cases it has seen."""

import json
import shutil
import zipfile
from pathlib import Path

import fakes
import pytest
import torch
import training
from training import TINY, stopping_after, train, weights

import nnunet_unc
from nnunet_unc import UserError
from nnunet_unc.inference.out_of_fold import OutOfFold
from nnunet_unc.models import record
from nnunet_unc.trainers.privacy import remove_case_names

SAMPLING = "nnUNetTrainerCheckpointSampling"
STORED = Path(__file__).parents[1] / "stored"
CASES = [f"mrn471100{number}" for number in range(5)]


def split(held_out):
    return {"train": [case for case in CASES if case != held_out], "val": [held_out]}


def write_splits(root, *held_out):
    (root / "pre/Dataset001_Test/splits_final.json").write_text(json.dumps(list(map(split, held_out))))


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A dataset whose dataset.json and plans name its cases and paths. Fold N holds out case N."""
    monkeypatch.setattr(training, "CASES", CASES)
    for name, value in training.prepare(tmp_path).items():
        monkeypatch.setenv(name, value)
    write_splits(tmp_path, *CASES)
    files = {case: {"images": [f"{tmp_path}/images/{case}_0000.nii.gz"], "label": f"{case}.nii.gz"} for case in CASES}

    def add_notes(plans):
        plans["pretrain_info"] = {"checkpoint_path": f"{tmp_path}/pretrained.pth"}
        plans["configurations"]["net"]["excluded"] = [CASES[0]]
        plans["configurations"]["net"]["data_identifier"] = f"{tmp_path}/pre/Dataset001_Test/nnUNetPlans_3d_fullres"

    fakes.edit_json(tmp_path / "pre/Dataset001_Test/nnUNetPlans.json", add_notes)
    fakes.edit_json(
        tmp_path / "pre/Dataset001_Test/dataset.json",
        lambda dataset: dataset.update(dataset=files, description=f"Made from {tmp_path}, without {CASES[1]}"),
    )
    nnunet_unc.configure(1, "net", "quick", {**TINY, "snapshots": 3}, trainer=SAMPLING)
    return tmp_path


@pytest.fixture
def fold(root):
    return root / "res/Dataset001_Test" / f"{SAMPLING}__nnUNetPlans__quick/fold_0"


@pytest.fixture
def hashed(monkeypatch):
    """Let the four training cases count as a list that is long enough to be hashed."""
    monkeypatch.setattr(record, "MIN_HASHED_CASES", 4)


def leaks(fold, root):
    """The checkpoints whose bytes hold a case's name or the temporary folder. torch does not compress them."""
    checkpoints = sorted(fold.glob("*.pth"))
    assert checkpoints
    secrets = [text.encode() for text in (*CASES, root.name)]
    return [path.name for path in checkpoints if any(secret in path.read_bytes() for secret in secrets)]


def seen(fold, cases=(*CASES, "new")):
    ensemble = nnunet_unc.Ensemble(fold, mirror=False)
    return [ensemble.was_trained_on(case, ensemble.members) for case in cases]


def to_format_2(fold, root):
    """Make a fold what release 0.3 would have left."""
    folder = root / "pre/Dataset001_Test"

    def change(content):
        del content["nnunet_unc"]["training"], content["nnunet_unc"]["held_out"]
        content["nnunet_unc"].update(format=2, training_cases=CASES[1:], validation_cases=CASES[:1])
        content["init_args"]["plans"] = json.loads((fold.parent / "plans.json").read_text())
        content["init_args"]["dataset_json"] = json.loads((folder / "dataset.json").read_text())

    for path in fold.glob("*.pth"):
        fakes.edit_checkpoint(path, change)
    (fold / "training_cases.json").unlink()
    assert len(leaks(fold, root)) == len(list(fold.glob("*.pth")))


def test_no_checkpoint_names_a_case_or_a_path_and_stock_commands_work(root, fold, cli, hashed):
    from nnunetv2.model_sharing.model_export import export_pretrained_model

    with stopping_after(2):
        train(SAMPLING, "quick")
    assert (fold / "checkpoint_latest.pth").is_file() and leaks(fold, root) == []
    train(SAMPLING, "quick", "--c")
    train(SAMPLING, "quick", "--val", validate=True)
    assert len(list(fold.glob("*.pth"))) == 5 and leaks(fold, root) == []
    assert seen(fold) == [False, True, True, True, True, False]

    model = ["-d", 1, "-c", "quick", "-tr", SAMPLING, "-i", root / "images", "-f", 0, "--disable_tta"]
    training.stock_predict(*model, "-o", root / "stock")
    assert (root / "stock" / f"{CASES[0]}.nii.gz").is_file()
    cli("predict", *model, "-o", root / "ours")
    members = json.dumps(json.loads((root / "ours/run.json").read_text())["members"])
    assert "run_id" in members and "mrn" not in members and root.name not in members

    (fold / "progress.png").touch()
    export_pretrained_model(1, root / "model.zip", ("quick",), SAMPLING, folds=(0,))
    with zipfile.ZipFile(root / "model.zip") as archive:
        archive.extractall(root / "published")
    (published,) = (root / "published").glob("*/*/fold_0")
    assert not (published / "training_cases.json").exists()
    (root / "pre/Dataset001_Test/splits_final.json").unlink()
    final = nnunet_unc.Ensemble(published, checkpoint="checkpoint_final.pth")
    assert [final.was_trained_on(case, final.members) for case in (*CASES[:2], "new")] == [False, None, None]


def test_our_trainer_adds_no_name_to_the_debug_file(root, fold):
    fakes.edit_json(root / "pre/Dataset001_Test/dataset.json", lambda d: (d.pop("dataset"), d.pop("description")))
    with stopping_after(2):
        train(SAMPLING, "quick")
    assert CASES[2] not in (fold / "debug.json").read_text()
    to_format_2(fold, root)
    train(SAMPLING, "quick", "--c")
    assert CASES[2] not in (fold / "debug.json").read_text()


def test_a_restart_takes_the_list_along_and_a_stale_list_is_not_believed(root, fold, hashed, caplog):
    train(SAMPLING, "quick")
    first = (fold / "training_cases.json").read_bytes()
    write_splits(root, CASES[1])
    with stopping_after(0):
        train(SAMPLING, "quick")
    assert (fold / "earlier_run_1/training_cases.json").read_bytes() == first
    assert json.loads((fold / "training_cases.json").read_text())["held_out"] == [CASES[1]]  # before any checkpoint
    with stopping_after(2):
        train(SAMPLING, "quick")
    assert not (fold / "earlier_run_2").exists()

    (fold / "training_cases.json").write_bytes(first)
    train(SAMPLING, "quick", "--c")
    assert (fold / "earlier_run_2/training_cases.json").read_bytes() == first
    (root / "pre/Dataset001_Test/splits_final.json").unlink()
    assert seen(fold) == [True, False, True, True, True, False]

    (fold / "training_cases.json").write_bytes(first)
    assert seen(fold) == [None] * 6
    assert "from another training run" in caplog.text


@pytest.mark.parametrize("is_hashed", [True, False])
def test_a_run_that_is_continued_with_another_split_has_seen_both(is_hashed, root, fold, request):
    if is_hashed:
        request.getfixturevalue("hashed")
    with stopping_after(2):
        train(SAMPLING, "quick")
    outdated = (fold / "training_cases.json").read_bytes()
    write_splits(root, CASES[1])
    train(SAMPLING, "quick", "--c")
    assert seen(fold) == [True] * 5 + [False]

    (fold / "validation").mkdir()
    (fold / "validation" / f"{CASES[1]}.nii.gz").touch()
    (fold / "training_cases.json").write_bytes(outdated)
    assert seen(fold) == [None] * 6
    (fold / "training_cases.json").unlink()
    assert seen(fold) == [None] * 6


def test_a_run_that_is_continued_with_another_split_and_no_list_holds_nothing_out(root, fold, hashed, capsys):
    with stopping_after(2):
        train(SAMPLING, "quick")
    outdated = (fold / "training_cases.json").rename(root / "outdated.json")
    write_splits(root, CASES[1])
    with stopping_after(3):
        train(SAMPLING, "quick", "--c")
    assert "it is unknown which cases it has not seen" in capsys.readouterr().out
    train(SAMPLING, "quick", "--c")
    assert seen(fold) == [True, None, True, True, True, None]
    with pytest.raises(UserError, match=r"another split .* Train it again"):
        OutOfFold(nnunet_unc.Ensemble(fold).members, root / "pre/Dataset001_Test/splits_final.json")
    shutil.copy(outdated, fold / "training_cases.json")
    assert seen(fold) == [None] * 6


def test_out_of_fold_with_the_lists_and_without(root, fold, cli, hashed):
    train(SAMPLING, "quick", fold=0)
    train(SAMPLING, "quick", fold=1)
    splits = (root / "pre/Dataset001_Test/splits_final.json").rename(root / "splits.json")
    for case in CASES[2:]:
        (root / f"images/{case}_0000.nii.gz").unlink()
    predict = ["predict", "-m", fold.parent, "-i", root / "images", "--disable_tta", "--out-of-fold", "-o"]

    def members(result):
        records = [json.loads((root / result / f"members/{case}.json").read_text()) for case in CASES[:2]]
        assert [each["provenance"] for each in records] == ["out_of_fold"] * 2
        return [each["inputs"]["members"] for each in records]

    cli(*predict, root / "own")
    assert members("own") == [[0, 1, 2], [3, 4, 5]]
    for path in fold.parent.glob("*/training_cases.json"):
        path.unlink()
    assert "Pass --splits" in cli(*predict, root / "published", status=2)
    cli(*predict, root / "published", "--splits", splits)
    assert members("published") == members("own")
    splits.write_text(json.dumps([split(CASES[1]), split(CASES[0])]))
    assert "was trained on other cases than" in cli(*predict, root / "swapped", "--splits", splits, status=2)


def test_a_run_of_format_2_goes_on_in_format_3(root, fold):
    with stopping_after(2):
        train(SAMPLING, "quick")
    to_format_2(fold, root)
    before = weights(fold / "checkpoint_epoch_0002.pth")
    fakes.edit_checkpoint(fold / "checkpoint_latest.pth", lambda content: content.update(_best_ema=2))  # never beaten
    write_splits(root, CASES[1])
    train(SAMPLING, "quick", "--c")
    assert leaks(fold, root) == []
    assert {torch.load(path, weights_only=False)["nnunet_unc"]["format"] for path in fold.glob("*.pth")} == {3}
    assert torch.load(fold / "checkpoint_epoch_0002.pth", weights_only=True)
    assert weights(fold / "checkpoint_epoch_0002.pth").equal(before)
    assert seen(fold) == [True] * 5 + [False]


def test_a_finished_run_keeps_its_checksums_until_its_names_are_removed(root, fold):
    train(SAMPLING, "quick")
    to_format_2(fold, root)
    before = {path: path.read_bytes() for path in fold.glob("*.pth")}
    write_splits(root, CASES[1])
    train(SAMPLING, "quick", "--c")
    assert {path: path.read_bytes() for path in fold.glob("*.pth")} == before
    assert set(remove_case_names(fold.parent)) == set(before)
    assert leaks(fold, root) == []
    assert seen(fold) == [False, True, True, True, True, False]


@pytest.mark.parametrize("stored", ["format1", "format2"])
def test_removing_the_names_from_a_stored_model(stored, tmp_path):
    original = STORED / stored / "model"
    model = shutil.copytree(original, tmp_path / "model")
    fold = (model / "fold_0").rename(model / "fold_all")
    shutil.copytree(original / "fold_0", model / "fold_0")
    assert len(remove_case_names(model)) == 6 and remove_case_names(model) == []
    for path in fold.glob("*.pth"):
        assert b"case1" in (original / "fold_0" / path.name).read_bytes() and b"case1" not in path.read_bytes()
        assert weights(path).equal(weights(original / "fold_0" / path.name))
    assert seen(model, training.CASES) == seen(original, training.CASES)

    shutil.copy(STORED / "checkpoint_format3/fold_0/checkpoint_final.pth", fold / "other.pth")
    shutil.copy(original / "fold_0/checkpoint_final.pth", fold)
    with pytest.raises(UserError, match="different training runs"):
        remove_case_names(fold)
