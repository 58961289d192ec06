"""The demo, and the manual against the product."""

import re
import shlex
from pathlib import Path

import fakes
import pytest

import nnunet_unc
from nnunet_unc.cli import COMMANDS, build_parser, main
from nnunet_unc.settings import TRAINERS, TrainingSettings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def text(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("nnunet-unc ")]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert main(["demo", "-o", str(folder)]) == 0
    return folder


@pytest.fixture
def in_demo(demo, monkeypatch):
    monkeypatch.chdir(demo)
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(name, str(demo / name))
    return demo


@pytest.mark.slow
def test_the_demo_learns_and_runs_every_command(demo, open_page):
    assert fakes.table(demo / "report/metrics.csv").query("metric == 'dice'")["value"].min() > 0.7
    index = open_page(demo / "index.html")
    assert set(re.findall(r"\$ nnunet-unc (\S+)", index.inner_text("body"))) == set(COMMANDS) - {"demo"}
    links = [link.get_attribute("href") for link in index.locator("a").all()]
    assert ["synthetic" in open_page(demo / link).inner_text("body") for link in links] == [True] * 5
    assert b"lesion: doubtful" in (demo / "slicer/new1.seg.nrrd").read_bytes()
    verdicts = fakes.table(demo / "triage/triage.csv").set_index("case")
    assert verdicts.loc["spoiled", "verdict"] == "review" and "field of view" in verdicts.loc["spoiled", "reasons"]
    assert set(verdicts.query("verdict == 'accept'")["rests_on"]) == {"cross_validation"}
    assert fakes.table(demo / "audit/audit.csv").loc[0, ["case", "finding"]].tolist() == ["phantom01", "flipped"]
    assert len(fakes.table(demo / "results/cleaned/lesions.csv")) < len(fakes.table(demo / "results/new/lesions.csv"))


@pytest.mark.slow
def test_the_tutorial_runs(in_demo, cli):
    for command in commands(text("tutorial.md"))[1:]:  # the first is the demo
        cli(*command)
    assert set(fakes.table(in_demo / "mine/report/metrics.csv")["run"]) == {"out", "calibrated"}


@pytest.mark.slow
def test_the_python_examples_run(in_demo):
    scope = {}
    for block in blocks(text("python.md"), "python"):
        exec(block, scope)
    assert scope["prediction"].variance().max() > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    content = page.read_text(encoding="utf-8")
    for command in commands(content):
        build_parser().parse_args([re.sub(r"^\$\w+$", "0", word) for word in command])
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", content):
        assert (page.parent / target).exists()


def test_the_reference_is_complete(capsys):
    flags = set()
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        flags |= set(re.findall(r"^  (--?[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    for page, names in {
        "commands.md": flags - {"-h"},
        "training.md": {*TRAINERS, *TrainingSettings.model_fields},
        "python.md": set(nnunet_unc.__all__),
    }.items():
        assert [name for name in names if not re.search(rf"`{name}\b", text(page))] == []
