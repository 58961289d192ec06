"""A page is not replaced by one that lacks cases which have failed."""

import errno
from pathlib import Path

import fakes
import numpy as np
import pytest
from random_use import visible

import nnunet_unc
from nnunet_unc.report.review.pictures import PictureWriter

SHAPE = (8, 16, 16)
COMMANDS = {
    "report": ["report", "-i", "out", "--reference", "truth", "-o", "page"],
    "review": ["review", "-i", "out", "--images", "images", "-o", "page"],
}


def make_result(cases, seed=0):
    maps = {case: fakes.blobs(2, SHAPE, seed + number) for number, case in enumerate(cases)}
    for case, members in maps.items():
        fakes.save(Path(f"truth/{case}.nii.gz"), (members[0] > 0.5).astype(np.uint8))
    fakes.make_images(Path("images"), cases, shape=SHAPE)
    nnunet_unc.combine(fakes.make_members(Path(), maps), "out", overwrite=True)


@pytest.fixture(autouse=True)
def result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nnunet_unc.report.figures.figure_files", lambda *_: {})
    monkeypatch.setattr("nnunet_unc.report.figures.picture", lambda *_, **__: "")
    make_result("abc")


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_complete_page_stays(command, cli):
    cli(*command)
    before = fakes.contents(Path("page"))
    Path("out/members/b.json").unlink()
    assert "stays as it was" in cli(*command, status=1)
    assert fakes.contents(Path("page")) == before


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_new_case_that_fails_does_not_hold_a_page_back(command, cli):
    cli(*command)
    before = fakes.contents(Path("page"))
    make_result("abcde")
    Path("out/members/d.json").unlink()
    assert "any others are finished" in cli(*command, status=1)
    assert fakes.contents(Path("page")) != before and not Path("page/set_aside").exists()


def test_a_page_of_other_patients_never_stays(cli):
    cli(*COMMANDS["review"])
    before = visible(Path("page"))
    make_result("abc", seed=50)
    Path("out/members/b.json").unlink()
    Path("page/set_aside/1").mkdir(parents=True)
    Path("page/set_aside/1/review.html").touch()
    cli(*COMMANDS["review"], status=1)
    assert Path("page/review.html").read_bytes() != before["review.html"]
    assert visible(Path("page/set_aside/2")) == before, "the earlier page keeps all its pictures"


def test_a_verdict_never_stays_for_a_case_that_fails_now(cli):
    cli("triage", "-i", "out", "-o", "page")
    before = Path("page/triage.csv").read_bytes()
    Path("out/members/b.json").unlink()
    cli("triage", "-i", "out", "-o", "page", status=1)
    assert fakes.table("page/triage.csv").set_index("case")["verdict"]["b"] == "unusable"
    assert Path("page/set_aside/1/triage.csv").read_bytes() == before


def test_a_full_disk_is_named_and_costs_no_page(cli, monkeypatch):
    cli(*COMMANDS["review"])
    before = fakes.contents(Path("page"))
    write = PictureWriter.image
    calls = []

    def fill_the_disk(*arguments):
        calls.append(arguments)
        if len(calls) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    monkeypatch.setattr(PictureWriter, "image", fill_the_disk)
    assert "A disk is full" in cli(*COMMANDS["review"], "-np", 1, status=1)
    assert fakes.contents(Path("page")) == before
