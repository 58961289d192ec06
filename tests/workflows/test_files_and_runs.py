"""Bad input gets one clear message, and nothing is lost when a run goes wrong."""

import errno
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import time
import zipfile

import fakes
import nibabel
import numpy as np
import pytest
import torch

import nnunet_unc
from nnunet_unc.io.images import nifti


@pytest.fixture
def model(tmp_path):
    return fakes.make_model(tmp_path / "results" / "Dataset001_Test" / "nnUNetTrainer__nnUNetPlans__net", snapshots=2)


@pytest.fixture
def images(tmp_path):
    return fakes.make_images(tmp_path / "in", "abc")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(cli, model, images, out):
    return lambda *more, **options: cli(
        "predict", "-m", model, "-i", images, "-o", out, "--disable_tta", *more, **options
    )


def masks(folder):
    return sorted(path.name.removesuffix(".nii.gz") for path in folder.glob("*.nii.gz"))


def test_the_result_folder(predict, out):
    assert "fold_1: 2 (checkpoint_epoch_0001.pth to checkpoint_epoch_0002.pth)" in predict()
    maps = [
        "",
        "probability/lesion/",
        "variance/lesion/",
        "entropy/",
        "mutual_information/",
        "lesions/lesion/",
        "candidates/lesion/",
        "members/mean_logit/lesion/",
    ]
    expected = {f"{folder}{case}.nii.gz" for folder in maps for case in "abc"}
    expected |= {f"members/{case}.{ending}" for case in "abc" for ending in ("npz", "json")}
    expected |= {"lesions.csv", "candidates.csv", "cases.csv", "run.json", "dataset.json", "plans.json"}
    expected |= {".nnunet-unc.json"}
    assert set(fakes.contents(out)) == expected
    assert fakes.load(out / "probability/lesion/a.nii.gz").dtype == np.float32
    run = json.loads((out / "run.json").read_text())
    assert (run["format"], len({member["sha256"] for member in run["members"]}), set(run["timings"])) == (
        5,
        4,
        set("abc"),
    )
    assert ",".join(fakes.table(out / "lesions.csv")) == (
        "case,label,lesion,voxels,volume_ml,x,y,z,lsu,votes,mean_probability,mean_variance,mean_entropy,"
        "mean_mutual_information,volume_cv"
    )
    assert ",".join(fakes.table(out / "cases.csv")) == (
        "case,label,volume_ml,volume_sd_ml,lesions,psu,pairwise_dice,between_fold_share"
    )


def test_every_flag_of_stock_predict(cli, model, images, out, monkeypatch):
    import inspect
    import re

    from nnunetv2.inference.predict_from_raw_data import predict_entry_point

    from nnunet_unc.cli import build_parser

    stock = set(re.findall(r"add_argument\('(-[-\w]+)'", inspect.getsource(predict_entry_point)))
    ours = build_parser()._subparsers._group_actions[0].choices["predict"]._option_string_actions
    assert len(stock) > 15 and stock <= set(ours)
    monkeypatch.setenv("nnUNet_results", str(model.parents[1]))
    cli(
        *(
            "predict",
            "-i",
            images,
            "-o",
            out,
            "-d",
            1,
            "-c",
            "net",
            "-tr",
            "nnUNetTrainer",
            "-p",
            "nnUNetPlans",
            "-f",
            1,
        ),
        *("-chk", "checkpoint_final.pth", "-npp", 0, "-nps", 0, "-num_parts", 2, "-part_id", 0, "-device", "cpu"),
        *("--continue_prediction", "--disable_progress_bar", "--not_on_device", "--verbose"),
    )
    assert masks(out) == ["a", "c"]
    members = json.loads((out / "run.json").read_text())["members"]
    assert {member["name"].split("/", 1)[1] for member in members} == {"fold_1/checkpoint_final.pth"}


def test_parts_end_with_complete_tables(predict, out):
    predict("-num_parts", 2, "-part_id", 1)
    predict("-num_parts", 2, "-part_id", 0, "--overwrite")
    assert fakes.table(out / "cases.csv")["case"].tolist() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", 0, 3], "has no fold_3"),
        (["-chk", "nothing.pth"], "Choose with -chk from: checkpoint_epoch_0001.pth"),
        (["-device", "cuda:99"], "is not available"),
        (["-step_size", 0], "step size"),
        (["-num_parts", 2, "-part_id", 2], "-part_id"),
        (["--maps", "varience"], "no map 'varience'"),
        (["--labels", "liver"], "Choose from: lesion"),
        (["--threshold", 0.5512], "Use 0.55"),
        (["--out-of-fold"], "--splits"),
        (["-d", 1], "either with -d and -c, or with -m"),
    ],
)
def test_mistakes_stop_before_anything_is_written(arguments, message, predict, out):
    assert message in predict(*arguments, status=2)
    assert not out.exists()


def test_missing_model(cli, model, images, out, monkeypatch):
    monkeypatch.delenv("nnUNet_results", raising=False)
    command = ["predict", "-i", images, "-o", out, "-c", "3d_fullres", "-d"]
    assert "nnUNet_results is not set" in cli(*command, 1, status=2)
    monkeypatch.setenv("nnUNet_results", str(model.parents[1]))
    assert "Choose from: Dataset001_Test" in cli(*command, 2, status=2)
    assert "nnUNetTrainer__nnUNetPlans__net" in cli(*command, "Dataset001_Test", status=2)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def truncate_within(path):
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:5000]))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit_header(**fields):
    def edit(path):
        content = gzip.decompress(path.read_bytes())
        header = nibabel.Nifti1Header(content[:348])
        for key, value in fields.items():
            header[key] = value
        path.write_bytes(gzip.compress(header.binaryblock + content[348:]))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "copy or export it again"),
        (truncate_within, "is truncated"),
        (flip_a_bit, "copy or export it again"),
        (lambda path: path.write_bytes(b""), "Cannot read"),
        (edit_header(dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]), "the limit is 2,147,483,647"),
        (edit_header(dim=[3, 1200, 1200, 1200, 1, 1, 1, 1]), "is truncated"),
        (edit_header(dim=[4, 20, 22, 6, 2, 1, 1, 1]), "several volumes"),
        (edit_header(qform_code=0, srow_x=[1, 1e-3, 0, 0]), "sheared"),
        (lambda path: fakes.save(path, fakes.noise(), np.diag([900, 900, 900, 1])), "Resampled from spacing"),
    ],
)
def test_one_bad_image_among_three(damage, message, predict, images, out):
    damage(images / "b_0000.nii.gz")
    printed = predict(status=1)
    assert "b_0000.nii.gz" in printed and message in printed
    assert masks(out) == ["a", "c"]
    fakes.make_images(images, "abc")
    assert "1 case(s) to predict, 2 done before" in predict()


def test_an_unpacked_copy_beside_the_image_is_not_read_in_its_place(predict, images, out, tmp_path):
    predict()
    clean = fakes.contents(out, ["inputs", "images"])
    fakes.save(images / "a_0000.nii", fakes.noise(seed=9))
    (images / "b_0000.nii.gz").rename(images / "b_0000.NII.GZ")
    nibabel.save(nibabel.load(images / "c_0000.nii.gz"), images / "c_0000.nii")
    (images / "c_0000.nii.gz").unlink()
    predict("--overwrite")
    assert fakes.contents(out, ["inputs", "images"]) == clean


def test_channels_and_strays(cli, tmp_path, out):
    model = fakes.make_model(tmp_path / "model", fakes.plans_json(channels=2), fakes.dataset_json(channels=2))
    images = fakes.make_images(tmp_path / "in", "abcd", channels=2)
    (images / "b_0001.nii.gz").unlink()
    shutil.copy(images / "c_0001.nii.gz", images / "c_0002.nii.gz")
    fakes.save(images / "d_0001.nii.gz", fakes.noise(), fakes.oblique())
    for stray in ("._a_0000.nii.gz", "Thumbs.db", "notes.txt"):
        (images / stray).write_text("stray")
    printed = cli("predict", "-m", model, "-i", images, "-o", out, status=1)
    assert "b_0001.nii.gz (channel MR1) is missing" in printed
    assert "c_0002.nii.gz is one channel more" in printed
    assert "d_0001.nii.gz is not on the grid of" in printed
    assert masks(out) == ["a"]


def test_odd_names_survive(cli, tmp_path, out):
    cases, labels = ["001", "NA", "sub.01 é", "=1+1", "a[b]_0000"], {"background": 0, "left/right": 1, "..": 2}
    model, images = (
        fakes.make_model(tmp_path / "model", dataset=fakes.dataset_json(labels)),
        fakes.make_images(tmp_path / "in", cases),
    )
    cli("predict", "-m", model, "-i", images, "-o", out, "--disable_tta")
    assert (
        masks(out) == masks(out / "variance" / "left%2Fright") == masks(out / "probability" / "%2E%2E") == sorted(cases)
    )
    rows = fakes.table(out / "cases.csv")
    assert set(rows["case"]) == {"001", "NA", "sub.01 é", "'=1+1", "a[b]_0000"}
    assert set(rows["label"]) == {"left/right", ".."}


def test_choosing_maps_and_labels(cli, tmp_path, images, out):
    model = fakes.make_model(tmp_path / "model", dataset=fakes.dataset_json(fakes.CLASSES))
    fakes.set_logits(model / "fold_0" / "checkpoint_final.pth", [0.0, 20.0, 0.0])
    cli("predict", "-m", model, "-i", images, "-o", out, "--maps", "variance", "--labels", "tumour")
    assert {path.parent.relative_to(out).as_posix() for path in out.rglob("*.gz")} == {".", "variance/tumour"}
    assert (fakes.load(out / "a.nii.gz") == 1).all(), "the mask still has the labels that were not chosen"


def test_a_rerun_finishes_what_is_missing(predict, out):
    predict()
    whole = fakes.contents(out)
    (out / "variance/lesion/b.nii.gz").unlink()
    untouched = (out / "a.nii.gz").stat().st_mtime_ns
    assert "1 case(s) to predict" in predict()
    assert fakes.contents(out) == whole
    assert (out / "a.nii.gz").stat().st_mtime_ns == untouched


@pytest.mark.parametrize("change", ["settings", "model", "image", "cohort"])
def test_a_rerun_with_something_else_needs_overwrite(change, predict, model, images, out):
    predict()
    (out / "notes.txt").write_text("mine")
    before, more = fakes.contents(out), []
    if change == "settings":
        more = ["--maps", "probability"]
    elif change == "model":
        fakes.set_logits(model / "fold_0" / "checkpoint_epoch_0001.pth", [0.0, 1.0])
    elif change == "image":
        fakes.save(images / "b_0000.nii.gz", fakes.noise(seed=7))
    else:
        (images / "b_0000.nii.gz").unlink()
    assert "--overwrite" in predict(*more, status=2)
    assert fakes.contents(out) == before
    predict(*more, "--overwrite")
    replaced = fakes.contents(out)
    shutil.rmtree(out)
    predict(*more)
    assert replaced == {**fakes.contents(out), "notes.txt": b"mine"} != before


def test_no_command_writes_into_a_folder_that_it_did_not_make(predict, cli, images, out):
    out.mkdir()
    (out / "a.nii.gz").write_text("precious")
    assert "did not make" in predict("--overwrite", status=2)
    assert "did not make" in cli("demo", "-o", out, status=2)
    assert "did not make" in cli("correct-bias", "-i", images, "-o", out, status=2)
    (out / "run.json").write_text('{"format": 1}')
    assert "not written by nnunet-unc" in predict("--overwrite", status=2)
    assert (out / "a.nii.gz").read_text() == "precious"


def test_a_later_format_is_refused(predict, out):
    predict()
    fakes.edit_json(out / "run.json", lambda run: run.update(format=6))
    assert "Upgrade nnunet-unc" in predict("--overwrite", status=2)


def test_disk_full(predict, out, monkeypatch):
    write = nifti.write_box

    def filling(path, *arguments):
        if path.match("entropy/b.nii.gz"):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(nifti, "write_box", filling)
        assert "No space left on device" in predict(status=1)
    assert not list(out.rglob("b.*"))
    predict()
    assert masks(out) == ["a", "b", "c"]


@pytest.mark.slow
def test_killed_at_random_moments(model, tmp_path):
    """Each run is killed a little after it has started to write. The last one ends as an uninterrupted run does."""
    images = fakes.make_images(tmp_path / "many", [f"c{number}" for number in range(24)])
    nnunet_unc.predict(nnunet_unc.Ensemble(model, mirror=False), images, tmp_path / "whole")
    late = ["device", "precision", "network"]  # run.json gets these at the end
    whole, out, rng = fakes.contents(tmp_path / "whole", late), tmp_path / "out", random.Random(0)
    command = [sys.executable, "-m", "nnunet_unc", "predict", "-m", model, "-i", images, "-o", out, "--disable_tta"]
    for _ in range(3):
        with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
            next(line for line in process.stderr if "is done" in line or "done before" in line)
            time.sleep(rng.uniform(0.1, 0.35))
            process.kill()
        visible = {name: content for name, content in fakes.contents(out, late).items() if "partial" not in name}
        assert visible.items() <= whole.items(), "a visible file is whole"
    assert visible != whole
    subprocess.run(command, check=True, capture_output=True)
    assert {
        name: content for name, content in fakes.contents(out).items() if not name.endswith(".partial")
    } == fakes.contents(tmp_path / "whole")


def test_checkpoints_from_ddp_compile_and_numpy_1(predict, model, out):
    predict()
    hashes = ["sha256", "ensemble", "id", "run"]  # they follow the checkpoints' bytes
    plain = fakes.contents(out, hashes)
    for path in model.glob("fold_0/*.pth"):
        fakes.edit_checkpoint(
            path,
            lambda c: c.update(network_weights={f"module._orig_mod.{k}": v for k, v in c["network_weights"].items()}),
        )
    for path in model.glob("fold_1/*.pth"):
        with zipfile.ZipFile(path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in entries.items():
                archive.writestr(
                    name, content.replace(b"numpy._core", b"numpy.core") if name.endswith(".pkl") else content
                )
    predict("--overwrite")
    assert fakes.contents(out, hashes) == plain


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_checkpoints_are_refused_by_name(predict, model, tmp_path):
    path = model / "fold_1" / "checkpoint_epoch_0002.pth"
    good = path.read_bytes()
    fakes.edit_checkpoint(path, lambda checkpoint: checkpoint.update(extra=MakesAFolder(tmp_path / "ran")))
    assert f"{path} would run code" in predict(status=2)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(good[:5000])
    assert f"{path} is truncated" in predict(status=2)
    torch.save({"weights": torch.ones(1)}, path)
    assert f"Cannot read {path}" in predict(status=2)


def architecture(plans):
    return plans["configurations"]["net"]["architecture"]


@pytest.mark.parametrize(
    "change",
    [
        lambda plans, ran: architecture(plans).update(network_class_name="builtins.dict"),
        lambda plans, ran: architecture(plans).update(network_class_name="planted.Network"),
        lambda plans, ran: architecture(plans).update(network_class_name="torch.nn.modules.module.OrderedDict"),
        lambda plans, ran: architecture(plans)["arch_kwargs"].update(nonlin="os.mkdir", nonlin_kwargs={"path": ran}),
        lambda plans, ran: architecture(plans)["arch_kwargs"].update(
            nonlin="torch.nn.parallel.distributed.os.mkdir", nonlin_kwargs={"path": ran}
        ),
        lambda plans, ran: plans["configurations"]["net"].update(resampling_fn_data="deepcopy"),
        lambda plans, ran: plans["configurations"]["net"].update(preprocessor_name="maybe_mkdir_p"),
        lambda plans, ran: plans["configurations"]["net"].update(normalization_schemes=["ABC"]),
        lambda plans, ran: plans["configurations"]["net"].update(patch_size=[4096] * 3),
        lambda plans, ran: plans["configurations"]["net"].update(inherits_from="net"),
        lambda plans, ran: plans.update(image_reader_writer="load_json"),
        lambda plans, ran: plans.update(label_manager="time"),
    ],
)
def test_plans_cannot_run_code(change, predict, model, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    (tmp_path / "planted.py").write_text(f"import os; os.mkdir({str(ran)!r})")
    monkeypatch.syspath_prepend(tmp_path)
    fakes.edit_json(model / "plans.json", lambda plans: change(plans, str(ran)))
    assert "plans" in predict(status=2)
    assert not ran.exists()


def test_a_trusted_network_class(predict, model, tmp_path, monkeypatch):
    source = (
        "from dynamic_network_architectures.architectures.unet import PlainConvUNet\nclass Net(PlainConvUNet): pass"
    )
    (tmp_path / "our_lab.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    fakes.edit_json(model / "plans.json", lambda plans: architecture(plans).update(network_class_name="our_lab.Net"))
    assert "--trust our_lab" in predict(status=2)
    predict("--trust", "our_lab")


def test_a_fold_that_died_is_named(predict, model):
    (model / "fold_1" / "checkpoint_epoch_0002.pth").unlink()
    assert "fold_1 has 1 member(s) and fold_0 has 2" in predict(status=2)
    (model / "fold_1" / "checkpoint_final.pth").unlink()
    assert "fold_1 is unfinished" in predict(status=2)
    printed = predict("-chk", "checkpoint_*.pth")
    assert "unequal weight" in printed and "3 member(s) on" in printed, "the final weights count once"


def test_out_of_fold(predict, cli, model, images, out, tmp_path):
    splits = tmp_path / "splits_final.json"
    splits.write_text(json.dumps([{"train": ["b"], "val": ["a"]}, {"train": ["a"], "val": ["b"]}]))
    assert "c is in no split" in predict("--out-of-fold", "--splits", splits, status=1)
    for fold, case in enumerate("ab"):
        cli("predict", "-m", model, "-i", images, "-o", tmp_path / case, "-f", fold, "--disable_tta")
        assert (out / f"variance/lesion/{case}.nii.gz").read_bytes() == (
            tmp_path / case / f"variance/lesion/{case}.nii.gz"
        ).read_bytes()


def test_models_that_do_not_belong_together(cli, model, images, out, tmp_path):
    other = fakes.make_model(tmp_path / "other", dataset=fakes.dataset_json(fakes.CLASSES))
    assert "has the labels" in cli("predict", "-i", images, "-o", out, "-m", model, other, status=2)
    assert "given twice" in cli("predict", "-i", images, "-o", out, "-m", model, model, status=2)


def test_what_is_held_does_not_grow_with_members_or_cases(tmp_path, monkeypatch):
    """Counts the moments that are alive, not bytes; benchmarks/ measures those."""
    import weakref

    from nnunet_unc.uncertainty.blocks.running_moments import RunningMoments

    alive, most, start = weakref.WeakSet(), [], RunningMoments.__init__

    def counting(self, *arguments, **options):
        start(self, *arguments, **options)
        alive.add(self)
        most.append(len(alive))

    monkeypatch.setattr(RunningMoments, "__init__", counting)
    ensemble = nnunet_unc.Ensemble(fakes.make_model(tmp_path / "model", snapshots=3), mirror=False)
    nnunet_unc.predict(ensemble, fakes.make_images(tmp_path / "in", "abcde"), tmp_path / "out", write_workers=0)
    assert most == [1] * 5
