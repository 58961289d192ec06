"""No command replaces or deletes what it did not write, what the user has changed, or what has no successor yet."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fakes
import numpy as np
import pytest

import nnunet_unc
from nnunet_unc.demo import tour
from nnunet_unc.io.output_folder import OutputFolder

SHAPE = (10, 24, 22)


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    """Two members in m0 and m1, and their images."""
    monkeypatch.chdir(tmp_path)
    fakes.make_members(tmp_path, {case: fakes.blobs(2, seed=seed) for seed, case in enumerate("abc")})
    fakes.make_images(tmp_path / "images", "abc", shape=SHAPE)


@pytest.fixture
def combine(cli):
    return lambda *more, out="out", **options: cli("combine", "-i", "m0", "m1", "-o", out, *more, **options)


def draw_lesion(path):
    mask = fakes.load(path)
    mask[:3, :4, :5] = 1
    fakes.save(Path(path), mask)
    return mask


def test_an_input_is_never_an_output(cli, combine):
    combine()
    cli("review", "-i", "out", "--images", "images", "-o", "page")
    Path("link").symlink_to("out")
    before = fakes.contents(Path())
    assert "is an input" in cli("combine", "-i", "out", "-o", "link", "--overwrite", status=2)
    assert "is an input" in cli("apply", "-i", "link", "-o", "out", "--overwrite", status=2)
    assert fakes.contents(Path()) == before

    Path("linked_member").mkdir()
    for name in ("a.nii.gz", "b.nii.gz", "c.nii.gz", "dataset.json"):
        Path("linked_member", name).symlink_to(Path("out", name).resolve())
    assert "among, the inputs" in cli("combine", "-i", "linked_member", "-o", "out", "--overwrite", status=2)
    assert fakes.contents(Path("out")).items() >= {n[4:]: c for n, c in before.items() if n.startswith("out/")}.items()


def test_overwrite_leaves_the_output_of_another_command(cli, combine):
    combine()
    cli("apply", "-i", "out", "-o", "applied", "--threshold", 0.3)
    Path("applied/.nnunet-unc.json").unlink()  # as in a copy without hidden files
    assert "the output of `nnunet-unc apply`" in combine("--overwrite", out="applied", status=2)


def test_a_mask_that_the_user_drew_for_a_new_case_stays(combine):
    for member in ("m0", "m1"):
        Path(member, "later").mkdir()
        for path in Path(member).glob("c.*"):
            path.rename(Path(member, "later", path.name))
    combine()
    for path in Path().glob("m?/later/*"):
        path.rename(path.parents[1] / path.name)
    drawn = fakes.save(Path("out/c.nii.gz"), np.ones(SHAPE, np.uint8)).read_bytes()
    assert "c.nii.gz was not written by nnunet-unc" in combine("--overwrite", status=1)
    assert Path("out/c.nii.gz").read_bytes() == drawn
    assert fakes.table("out/cases.csv")["case"].tolist() == ["a", "b"]


def test_an_edited_mask_is_kept_and_used(cli, combine):
    combine()
    edited = draw_lesion("out/a.nii.gz")
    shutil.rmtree("out/entropy")
    assert "edited mask of a is kept" in combine()
    combine("--threshold", 0.7, "--overwrite")
    case = nnunet_unc.open_result("out").case("a")
    assert case.edited and np.array_equal(case.mask, edited) and case.lesions()["voxels"].sum() == edited.sum()

    assert "a.nii.gz was edited by hand" in cli("apply", "-i", "out", "-o", "cut", "--min-lesion-voxels", 2, status=1)
    assert fakes.table("cut/cases.csv")["case"].tolist() == ["b", "c"]
    cli("apply", "-i", "out", "-o", "copy")
    assert fakes.table("copy/cases.csv")["volume_ml"][0] == pytest.approx(edited.sum() / 1000)
    assert "was edited by hand" in cli("apply", "-i", "copy", "-o", "cut2", "--threshold", 0.3, status=1)

    fakes.make_members(Path(), {"a": fakes.blobs(2, seed=9)})
    assert "was edited, so it is not replaced" in combine("--overwrite", status=2)


def test_a_mask_that_an_editor_saved_in_another_axis_order(combine):
    combine()
    before = nnunet_unc.open_result("out").case("a").lesions()
    fakes.reorient(Path("out/a.nii.gz"), [(2, 1), (1, -1), (0, 1)])
    assert "0 case(s) to combine" in combine()
    assert not nnunet_unc.open_result("out").case("a").edited

    flipped = fakes.load("out/a.nii.gz")
    flipped[-1, 0, -1] = 1  # a new lesion, which is the last in the original order
    affine = fakes.nibabel.load("out/a.nii.gz").affine
    fakes.save(Path("out/a.nii.gz"), flipped, affine)
    after = nnunet_unc.open_result("out").case("a").lesions()
    np.testing.assert_allclose(after["lsu"], [*before["lsu"], 1])


@pytest.mark.parametrize(
    "name", ["a.nii.gz", "probability/lesion/a.nii.gz", "members/a.npz", "members/a.json", "run.json", "dataset.json"]
)
def test_a_rerun_repairs_a_file_that_was_cut_short(name, combine):
    combine()
    whole, path = fakes.contents(Path("out")), Path("out", name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    combine()
    assert fakes.contents(Path("out")) == whole


def test_a_damaged_case_blocks_no_other_and_is_never_read(cli, combine):
    combine()
    Path("out/members/a.json").write_text('{"run": ')
    fakes.save(Path("out/probability/lesion/b.nii.gz"), np.full(SHAPE, 0.9, np.float32))
    printed = cli("apply", "-i", "out", "-o", "applied", "--threshold", 0.3, status=1)
    assert "a.json" in printed and "b.nii.gz was changed or damaged" in printed
    assert fakes.table("applied/cases.csv")["case"].tolist() == ["c"]
    assert "set_aside" in combine()
    assert fakes.load("out/set_aside/1/probability/lesion/b.nii.gz").min() == np.float32(0.9)


def test_a_failed_overwrite_leaves_the_earlier_result_whole(combine):
    combine()
    before = fakes.contents(Path("out"))
    for case in "abc":
        np.savez(f"m1/{case}.npz", probabilities=np.full((2, *SHAPE), 7, np.float32))
    combine("--overwrite", "--threshold", 0.3, status=1)
    assert fakes.contents(Path("out")) == before


def test_a_linked_subfolder_keeps_no_stale_map(combine):
    combine()
    shutil.move("out/variance", "other_disk")
    Path("out/variance").symlink_to(Path("other_disk").resolve())
    Path("other_disk/lesion/mine.txt").write_text("mine")
    combine("--overwrite", "--maps", "probability")
    assert [path.name for path in Path("other_disk").rglob("*.*")] == ["mine.txt"]


def test_a_record_from_elsewhere_cannot_reach_outside_the_folder(combine):
    combine()
    Path("precious").write_text("mine")
    fakes.edit_json(Path("out/members/a.json"), lambda record: record["files"].append("../precious"))
    combine("--overwrite")
    assert Path("precious").read_text() == "mine"


def test_a_corrected_header_is_a_changed_input(combine):
    combine()
    before = fakes.table("out/cases.csv")["volume_ml"][0]
    for member in ("m0", "m1"):
        fakes.save(Path(member, "a.nii.gz"), fakes.load(f"{member}/a.nii.gz"), np.diag([2, 2, 2, 1]))
    assert "other input files (a)" in combine(status=2)
    combine("--overwrite")
    assert fakes.table("out/cases.csv")["volume_ml"][0] == pytest.approx(8 * before)


def test_equal_commands_at_once_end_with_what_one_makes():
    fakes.make_members(Path(), {f"c{number}": fakes.blobs(2, seed=number) for number in range(12)})
    nnunet_unc.combine(["m0", "m1"], "alone")
    code = "import nnunet_unc as u; u.combine; print(flush=True); input(); u.combine(['m0', 'm1'], 'shared')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    twins = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(2)]
    for twin in twins:
        twin.stdout.readline()
    for twin in twins:  # both have imported everything, and start together
        twin.stdin.write("\n")
        twin.stdin.flush()
    assert [twin.communicate() and twin.returncode for twin in twins] == [0, 0]
    assert fakes.contents(Path("shared")) == fakes.contents(Path("alone"))


def test_a_different_command_at_once_is_refused():
    writing, may_go_on = threading.Event(), threading.Event()

    def pause(done, total):
        writing.set()
        may_go_on.wait(60)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(nnunet_unc.combine, ["m0", "m1"], "out", progress=pause)
        writing.wait(60)
        try:
            with pytest.raises(nnunet_unc.UserError, match="is writing something else"):
                nnunet_unc.combine(["m0", "m1"], "out", average="logits", overwrite=True)
        finally:
            may_go_on.set()
    assert first.result() == ["a", "b", "c"]


def test_a_page_stays_until_its_successor_is_complete(cli, combine):
    combine()
    cli("review", "-i", "out", "--images", "images", "-o", "page")
    Path("page/pictures/screenshot.png").write_text("mine")
    before = fakes.contents(Path("page"))
    fakes.make_images(Path("wrong"), "abc", shape=(5, 5, 5))
    cli("review", "-i", "out", "--images", "wrong", "-o", "page", status=2)
    assert fakes.contents(Path("page")) == before
    cli("review", "-i", "out", "--images", "images", "-o", "page", "--disable_progress_bar")
    assert fakes.contents(Path("page")) == before


def test_a_page_of_the_first_release_is_set_aside():
    Path("page").mkdir()
    Path("page/.nnunet-unc.json").write_text(json.dumps({"command": "report", "files": ["old.csv", "report.html"]}))
    for name in ("old.csv", "report.html", "mine.txt"):
        Path("page", name).write_text(name)
    with OutputFolder("page", "report") as folder:
        folder.publish({"report.html": b"new"})
    kept = {"set_aside/1/old.csv": b"old.csv", "set_aside/1/report.html": b"report.html", "mine.txt": b"mine.txt"}
    assert fakes.contents(Path("page")) == {".nnunet-unc.json": '{"command": "report"}', "report.html": b"new", **kept}


def test_a_second_demo_keeps_the_users_files_and_a_failed_one_the_first_demo(cli, monkeypatch):
    def steps(folder, destination):
        for name in ("logs/1.txt", "nnUNet_results/Dataset902/model.pth", "index.html"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"demo {next(number)}")
        if fails:
            raise nnunet_unc.UserError("That command failed.")

    number, fails = iter(range(99)), False
    monkeypatch.setattr(tour, "_run_steps", steps)
    cli("demo", "-o", "demo")
    Path("demo/nnUNet_results/Dataset501").mkdir()
    Path("demo/nnUNet_results/Dataset501/model.pth").write_text("mine")
    cli("demo", "-o", "demo")
    fails = True
    assert "logs_of_failed_demo" in cli("demo", "-o", "demo", status=2)
    assert Path("demo/nnUNet_results/Dataset501/model.pth").read_text() == "mine"
    assert Path("demo/index.html").read_text() == "demo 5" and not Path("demo/set_aside").exists()


def test_configure_writes_through_a_link_and_loses_no_call(monkeypatch):
    fakes.describe(folder := Path("preprocessed/Dataset001_Test"))
    (folder / "plans.json").rename("shared.json")
    (folder / "nnUNetPlans.json").symlink_to(Path("shared.json").resolve())
    monkeypatch.setenv("nnUNet_preprocessed", "preprocessed")
    names = [f"call{number}" for number in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: nnunet_unc.configure(1, "net", name, {"epochs": 20}), names))
    assert set(json.loads(Path("shared.json").read_text())["configurations"]) == {"net", *names}


def test_apply_keeps_the_labels_and_maps_of_its_source(cli):
    heads = np.moveaxis(np.random.default_rng(0).dirichlet([1, 1, 1], (2, *SHAPE)), -1, 1)
    members = fakes.make_members(Path("classes"), {"a": heads}, fakes.CLASSES)
    cli("combine", "-i", *members, "-o", "out", "--labels", "liver", "--maps", "lesions")
    cli("apply", "-i", "out", "-o", "applied")
    assert fakes.contents(Path("applied"), fakes.HISTORY) == fakes.contents(Path("out"), fakes.HISTORY)
