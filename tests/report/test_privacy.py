"""What users publish holds no path of their machine, and no case name that it does not show."""

import re
import shutil
from pathlib import Path, PurePosixPath, PureWindowsPath

import fakes
import numpy as np
import PIL.Image
import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnunet_unc
from nnunet_unc.errors import CasesFailedError
from nnunet_unc.io.files import as_typed, distinct_names, without_parents

CASES = [f"patient{number}" for number in range(7)]
SHAPE = (10, 24, 22)
BROKEN = CASES[-1]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two overconfident runs that are both called `out`, on two disks. The first cannot read one case."""
    root = tmp_path_factory.mktemp("machine")
    home = root / "fast" / "Confidential O'Neill"
    maps = {case: fakes.blobs(3, SHAPE, seed, offset=-5) for seed, case in enumerate(CASES)}
    sharp = {case: members**4 / (members**4 + (1 - members) ** 4) for case, members in maps.items()}
    for case, members in maps.items():
        for shift, folder in enumerate(("truth", "rater"), 1):
            fakes.save(home / folder / f"{case}.nii.gz", np.roll(members[0] > 0.5, shift, 2).astype(np.uint8))
    fakes.make_images(home / "images", CASES, shape=SHAPE)
    (home / "cases.csv").write_text("case,patient,site\n" + "".join(f"{c},{c},{n % 2}\n" for n, c in enumerate(CASES)))
    members = fakes.make_members(home, sharp)
    shutil.copytree(members[0], root / "slow" / home.name / "out")
    nnunet_unc.combine(members, home / "combined")
    shutil.copytree(members[1], home / "out")
    (home / f"out/{BROKEN}.npz").write_bytes(b"cut short")
    return home


def hidden_text(path):
    """A figure's metadata."""
    if path.suffix == ".png":
        with PIL.Image.open(path) as picture:
            return str(picture.info)
    return str(pypdf.PdfReader(path).metadata) if path.suffix == ".pdf" else ""


def shown_text(path):
    if path.suffix == ".pdf":
        return "".join(page.extract_text() for page in pypdf.PdfReader(path).pages)
    return "" if path.suffix == ".png" else re.sub(r'base64,[^"]*', "", path.read_text("utf-8"))


def assert_private(output, home):
    parents = ["Confidential", "Neill", home.parents[1].name, output.parent.name]
    files = [path for path in output.rglob("*") if path.is_file() and ".nnunet-unc" not in str(path)]
    assert any(path.suffix == ".html" for path in files)
    for path in files:
        text = shown_text(path) + hidden_text(path)
        assert not [parent for parent in parents if parent in text], path.name
        assert "patient" not in path.name + hidden_text(path)


def test_report(home, tmp_path, monkeypatch, open_page):
    monkeypatch.chdir(tmp_path)
    runs = [home / "out", home.parents[1] / "slow" / home.name / "out", home / "m2"]
    options = {"cases": home / "cases.csv", "raters": [home / "truth", home / "rater"], "images": home / "images"}
    with pytest.raises(CasesFailedError) as failed:
        nnunet_unc.write_report(runs, home / "truth", tmp_path / "report", **options)
    assert str(home) in str(failed.value), "the terminal gets the full path"
    assert_private(tmp_path / "report", home)
    assert set(fakes.table(tmp_path / "report/metrics.csv")["run"]) == {"fast/.../out", "slow/.../out", "m2"}
    page = open_page(tmp_path / "report/report.html")
    assert [case for case in CASES if case in shown_text(tmp_path / "report/report.html")] == [BROKEN]
    assert BROKEN in page.inner_text("body")


def test_the_command_that_a_report_advises(home, tmp_path, monkeypatch, open_page):
    monkeypatch.chdir(tmp_path)
    nnunet_unc.write_report(home / "m1", home / "truth", tmp_path / "report", cases=home / "cases.csv")
    assert_private(tmp_path / "report", home)
    page = open_page(tmp_path / "report/report.html")
    assert "-i PATH_TO/m1 --reference PATH_TO/truth --cases PATH_TO/cases.csv" in page.inner_text("#summary")


def test_report_on_the_members_of_combine(home, tmp_path):
    """Earlier releases stored each member's absolute path as its name."""
    result = shutil.copytree(home / "combined", tmp_path / "combined")

    def name_by_path(run):
        run["format"] = 3
        for number, member in enumerate(run["members"]):
            member["name"] = str(home / f"m{number}")

    fakes.edit_json(result / "run.json", name_by_path)
    nnunet_unc.write_report(result, home / "truth", tmp_path / "report")
    assert_private(tmp_path / "report", home)
    assert set(fakes.table(tmp_path / "report/folds.csv")["fold"]) == {"m0", "m1", "m2"}


def test_explain(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"cases": home / "cases.csv", "atlas": "none", "seeds": 1, "workers": 1}
    with pytest.raises(CasesFailedError):
        nnunet_unc.explain(home / "out", home / "images", tmp_path / "explained", **options)
    assert (tmp_path / "explained/scores.csv").is_file()
    assert_private(tmp_path / "explained", home)


@pytest.mark.parametrize("from_root", [False, True])
def test_triage(home, tmp_path, monkeypatch, from_root):
    monkeypatch.chdir(tmp_path.anchor if from_root else tmp_path)
    images = shutil.copytree(home / "images", home / tmp_path.name / "scans")
    (images / f"{CASES[0]}_0000.nii.gz").unlink()
    with pytest.raises(CasesFailedError):
        nnunet_unc.triage(home / "out", tmp_path / "triaged", images=images)
    assert_private(tmp_path / "triaged", home)
    reasons = fakes.table(tmp_path / "triaged/triage.csv").set_index("case")["reasons"]
    assert reasons[CASES[0]].startswith("scans has no image") and str(Path("out", f"{BROKEN}.npz")) in reasons[BROKEN]
    assert "Replace each <code>PATH_TO" in (tmp_path / "triaged/triage.html").read_text("utf-8")


def test_audit(home, tmp_path):
    images = shutil.copytree(home / "images", home / tmp_path.name / "scans")
    (images / f"{CASES[0]}_0000.nii.gz").unlink()
    with pytest.raises(CasesFailedError):
        nnunet_unc.audit(home / "out", home / "truth", tmp_path / "audited", images=images, held_out=True)
    assert_private(tmp_path / "audited", home)
    assert "scans has no image" in (tmp_path / "audited/audit.html").read_text("utf-8")


def test_only_a_path_below_the_working_folder_stays(tmp_path, monkeypatch):
    (tmp_path / "ann").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "ann"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "ann"))
    monkeypatch.chdir(tmp_path / "ann")
    assert as_typed(tmp_path / "ann/study/out") == as_typed(Path("study/out")) == Path("study/out")
    assert as_typed(Path("../bob/out")) == Path("PATH_TO/out")
    monkeypatch.chdir(tmp_path)
    assert as_typed(tmp_path / "ann/study/out") == Path("PATH_TO/out")


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/ann/a/out", "/ann/b/out", "/ann/stock"], ["a/out", "b/out", "stock"]),
        (["/ann/out", "/disk/ann/out"], ["out", "disk/.../out"]),
        (["/ann/out", "/ann/out"], ["out", "out"]),
        ([r"C:\ann\out", r"D:\ann\out"], ["C/.../out", "D/.../out"]),
    ],
)
def test_names_keep_only_the_parents_that_differ(paths, names):
    assert distinct_names([(PureWindowsPath if ":" in path else PurePosixPath)(path) for path in paths]) == names


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4).map("/".join), unique=True))
def test_different_folders_get_different_names(paths):
    names = distinct_names([PurePosixPath("/", path) for path in paths])
    assert len(set(names)) == len(paths) and not any(name.startswith("/") for name in names)


@pytest.mark.parametrize(
    ("cause", "shortened"),
    [
        ("Cannot read /home/Ann Lee/a.nii (OSError: '/tmp/x1/b.nii').", "Cannot read a.nii (OSError: 'b.nii')."),
        (r"C:\Users\Ann Lee\a.nii or 'C:\\Users\\ann\\b.nii'", "a.nii or 'b.nii'"),
        (r"\\server\ann\a.nii and ../../ann/b.nii", "a.nii and b.nii"),
        ("/ann/a.nii differs from fold_0/validation", "a.nii differs from fold_0/validation"),
        ("1 / 10 of mm/s and/or https://example.org/a/b", "1 / 10 of mm/s and/or https://example.org/a/b"),
    ],
)
def test_a_path_outside_the_inputs_keeps_its_last_part(cause, shortened):
    assert without_parents(cause, []) == shortened
