"""What the strict build of the site does not check: docstrings, unlisted pages, and links from outside docs/."""

import re
from pathlib import Path

import griffe
import pytest
import yaml
from markdown.extensions.toc import slugify

import nnunet_unc

ROOT = Path(__file__).parents[2]
API_PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def package():
    return griffe.load("nnunet_unc", search_paths=[ROOT], allow_inspection=False)


def shown_members(name):
    """Return the methods and properties that the API reference lists under a class."""
    listed = re.search(rf"::: nnunet_unc\.{name}\n +options:\n +members: \[(.*)\]", API_PAGE)
    return listed[1].split(", ") if listed else []


def sections_of(documented):
    return documented.docstring.parse("google", returns_multiple_items=False, returns_named_value=False)


def undescribed_arguments(function):
    """Return the arguments that a docstring neither lists nor names in backticks."""
    sections = [section for section in sections_of(function) if isinstance(section, griffe.DocstringSectionParameters)]
    listed = {entry.name for section in sections for entry in section.value}
    described = {name.lstrip("*") for name in listed} | set(re.findall(r"`(\w+)`", function.docstring.value))
    return [argument.name for argument in function.parameters if argument.name not in described]


def test_the_api_reference_lists_every_public_name():
    assert sorted(re.findall(r"^::: nnunet_unc\.(\w+)$", API_PAGE, re.MULTILINE)) == sorted(nnunet_unc.__all__)


@pytest.mark.parametrize("name", nnunet_unc.__all__)
def test_a_public_docstring_is_well_formed_and_describes_every_argument(package, name, caplog):
    public = package[name].final_target
    for shown in [public, *(public[member] for member in shown_members(name))]:
        assert shown.docstring, shown.path
        prose = [section.value for section in sections_of(shown) if isinstance(section, griffe.DocstringSectionText)]
        assert ">>>" not in "".join(prose), f"{shown.path} has a doctest outside of a section Examples"
    if public.is_function:
        assert undescribed_arguments(public) == []
    assert caplog.messages == []  # griffe only warns of an argument that the signature lacks


def test_every_page_is_in_the_navigation():
    navigation = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))["nav"]
    pages = [page.relative_to(ROOT / "docs").as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert sorted(re.findall(r"[\w/-]+\.md", str(navigation))) == sorted(pages)


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_into_the_manual_lead_to_their_headings(page):
    links = re.findall(r"\]\((docs/[^)#]+\.md)(?:#([^)]+))?\)", (ROOT / page).read_text(encoding="utf-8"))
    assert links
    for target, anchor in links:
        headings = re.findall(r"^#+ (.+)$", (ROOT / target).read_text(encoding="utf-8"), re.MULTILINE)
        assert anchor in ["", *(slugify(heading, "-") for heading in headings)], f"{target}#{anchor}"
