"""The review page in Chromium."""

import fakes
import numpy as np
import pytest

import nnunet_unc

SHAPE, AFFINE = (10, 24, 22), fakes.oblique((1, 1, 3))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("review")
    calm = np.repeat(fakes.blobs(1, seed=2), 4, axis=0)
    maps = {"calm": calm, "<b>x": fakes.blobs(seed=1), "=1+1": fakes.blobs(seed=3, offset=-6), "none": 0 * calm}
    nnunet_unc.combine(fakes.make_members(root, maps, affine=AFFINE), root / "out")
    nnunet_unc.write_review(
        root / "out", fakes.make_images(root / "in", maps, shape=SHAPE, affine=AFFINE), root / "review"
    )
    return root


def column(page, table, number):
    return page.locator(f"#{table} tbody td:nth-child({number})").all_inner_texts()


def drawn(page):
    """Wait for the selected finding's pictures, and return them."""
    page.wait_for_function("document.getElementById('planes').style.visibility === 'visible'")
    page.wait_for_timeout(100)
    return page.evaluate("[...document.querySelectorAll('#planes canvas')].map(canvas => canvas.toDataURL())")


def test_ranking_sorting_and_filtering(root, open_page):
    page = open_page(root / "review/review.html")
    agreement = fakes.table(root / "out/cases.csv").set_index("case")["pairwise_dice"]
    assert agreement["<b>x"] < agreement["'=1+1"] < agreement["calm"] == 1
    assert column(page, "cases", 1) == ["<b>x", "=1+1", "calm", "none"]
    lesions, candidates = (
        fakes.table(root / f"out/{name}.csv").query("case == '<b>x'") for name in ("lesions", "candidates")
    )
    expected = [*lesions["lsu"].sort_values(ascending=False), *candidates["lsu"].sort_values()]
    assert [float(text) for text in column(page, "items", 2)] == pytest.approx(expected, abs=0.0051)
    worst = lesions.loc[lesions["lsu"].idxmax()]
    assert page.inner_text("#heading") == f"<b>x · lesion {worst['lesion']}"
    assert f"{worst['votes']} of 4 members" in page.inner_text("#facts")
    x, y, z = map(int, page.inner_text("#cursor").split())
    assert fakes.load(root / "out/lesions/lesion/<b>x.nii.gz")[z - 1, y - 1, x - 1] == worst["lesion"]

    page.click("#items th:nth-child(4) button")
    page.select_option("#kind", "lesion")
    page.fill("#least-voxels", "5")
    assert column(page, "items", 4) == [str(size) for size in sorted(lesions["voxels"], reverse=True) if size >= 5]
    page.fill("#search", "NON")
    assert page.inner_text("#heading") == "none · nothing to show"


def test_layers(root, open_page):
    page = open_page(root / "review/review.html")
    views = [drawn(page)]
    for key in "23o":
        page.keyboard.press(key)
        views.append(drawn(page))
    assert len(views[0]) == 4 and len({view[0] for view in views}) == 4
    assert page.inner_text("#bar").split() == ["0", "0.25"]


def test_decisions_survive_a_reload_and_become_masks(root, open_page, tmp_path):
    page = open_page(root / "review/review.html")
    page.on("dialog", lambda dialog: dialog.accept())
    page.keyboard.press("ArrowRight")
    rejected = int(page.inner_text("#heading").split()[-1])
    for key in ("r", "r", "ArrowUp", "u"):
        page.keyboard.press(key)
    page.select_option("#kind", "candidate")
    accepted = int(page.inner_text("#heading").split()[-1])
    page.keyboard.press("a")
    page.reload()
    assert page.inner_text("#tally").startswith("2 decided")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "decisions.csv")
    assert fakes.table(tmp_path / "decisions.csv")["case"].tolist() == ["'=1+1"] * 2
    nnunet_unc.apply(root / "out", tmp_path / "new", decisions=tmp_path / "decisions.csv")
    lesions, candidates = (fakes.load(root / "out" / kind / "lesion/=1+1.nii.gz") for kind in ("lesions", "candidates"))
    np.testing.assert_array_equal(
        fakes.load(tmp_path / "new/=1+1.nii.gz"), ((lesions > 0) & (lesions != rejected)) | (candidates == accepted)
    )


def test_left_right_and_aspect_ratio_in_any_axis_order(tmp_path, open_page):
    """A bright block in the patient's right, front and top corner of an image that is 40 x 20 x 30 mm."""
    image, lesion = np.full((10, 20, 40), 50, np.float32), np.zeros((10, 20, 40))
    image[5:, 10:, 20:], image[0, 0], lesion[7, 15, 30] = 100, 0, 1
    affine, views = np.diag([1, 1, 3, 1]), []
    for number, orientation in enumerate([[(0, 1), (1, 1), (2, 1)], [(2, -1), (0, -1), (1, 1)]]):
        fakes.reorient(fakes.save(tmp_path / f"in{number}/a_0000.nii.gz", image, affine), orientation)
        fakes.reorient(stored := fakes.save(tmp_path / "lesion.nii.gz", lesion, affine), orientation)
        stock = fakes.make_stock_folder(
            tmp_path / f"stock{number}", {"a": fakes.load(stored)}, affine=fakes.nibabel.load(stored).affine
        )
        page = open_page(nnunet_unc.write_review(stock, tmp_path / f"in{number}", tmp_path / f"review{number}"))
        views.append(drawn(page))
    assert views[0] == views[1]
    assert "no LSU" in page.inner_text(".notice")
    grey = (
        "([n, x, y]) => document.querySelectorAll('#planes canvas')[n].getContext('2d').getImageData(x, y, 1, 1).data"
    )

    def shade(*where):
        pixel = page.evaluate(grey, where)
        return "outside" if not pixel[3] else "bright" if pixel[0] > 200 else "dark"

    assert [shade(0, x, y) for x, y in ((60, 130), (420, 130), (60, 340), (60, 110))] == [
        "bright",
        "dark",
        "dark",
        "outside",
    ]
    assert [shade(1, x, y) for x, y in ((60, 70), (420, 70), (60, 400), (60, 50))] == [
        "bright",
        "dark",
        "dark",
        "outside",
    ]
    assert [shade(2, x, y) for x, y in ((100, 20), (380, 20), (100, 400), (70, 20))] == [
        "bright",
        "dark",
        "dark",
        "outside",
    ]


def test_pictures_load_only_when_needed(root, open_page):
    page = open_page(root / "review/review.html")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    drawn(page)
    asked.clear()
    page.keyboard.press("ArrowRight")
    drawn(page)
    assert len(asked) == 1 < len(list((root / "review/pictures").iterdir()))


def test_a_missing_image_is_named(root, tmp_path, cli):
    images = fakes.make_images(tmp_path / "in", ["calm", "none", "=1+1"], shape=SHAPE, affine=AFFINE)
    assert "has no image <b>x_0000.nii.gz" in cli(
        "review", "-i", root / "out", "--images", images, "-o", tmp_path / "review", status=1
    )
    assert "Check --images and --channel" in cli(
        "review", "-i", root / "out", "--images", images, "-o", tmp_path / "review", "--channel", 1, status=2
    )
    assert (tmp_path / "review/review.html").is_file()
