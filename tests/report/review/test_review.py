"""The review page in Chromium and in Firefox."""

import base64
import io
import json
import re
import shutil

import browsers
import fakes
import nibabel
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from scipy import ndimage

import nnunet_unc

SHAPE, AFFINE = (10, 24, 22), fakes.oblique((1, 1, 3))
FIRST, SECOND = "<b>x", "=1+1"
SCAN, OTHER_SCAN = "abcdef0123", "9876543210"
POINT_HEADER = "case,label,kind,number,decision,i,j,k,format\n"
MAPS = {
    "calm": np.repeat(fakes.blobs(1, seed=2), 4, axis=0),
    FIRST: fakes.blobs(seed=1, offset=-6),
    SECOND: fakes.blobs(seed=3, offset=-5),
    "none": np.zeros((4, *SHAPE)),
}


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def reader(request, tmp_path_factory):
    if request.param == "chromium":
        session = browsers.chromium(request.getfixturevalue("browser"))
    else:
        session = browsers.firefox(tmp_path_factory.mktemp("firefox"))
    with session as reader:
        yield reader
        reader.leave()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("review")
    nnunet_unc.combine(fakes.make_members(root, MAPS, affine=AFFINE), root / "out")
    images = fakes.make_images(root / "in", [*MAPS, "added"], shape=SHAPE, affine=AFFINE)
    nnunet_unc.write_review(root / "out", images, root / "review")
    return root


@pytest.fixture
def page(root, tmp_path):
    """A copy of the page that nobody has worked on."""
    return shutil.copytree(root / "review", tmp_path / "review") / "review.html"


@pytest.fixture
def she(reader, page):
    return reader.open(page)


def decided(reader):
    """The listed findings that have a decision."""
    rows = zip(reader.column("findings", "Finding"), reader.column("findings", "Decision"), strict=True)
    return {finding: decision for finding, decision in rows if decision}


def selected(reader):
    return reader.text("#heading").rpartition(" · ")[2]


def expected_findings(root, case):
    """A case's findings from the result's tables, with the chance that the mask is wrong about each."""
    lesions, candidates = (fakes.table(root / f"out/{name}.csv") for name in ("lesions", "candidates"))
    lesions = lesions.assign(name="lesion " + lesions["lesion"].astype(str), wrong=1 - lesions["mean_probability"])
    candidates = candidates.assign(name="candidate " + candidates["candidate"].astype(str))
    table = pd.concat([lesions, candidates.assign(wrong=candidates["mean_probability"])])
    table = table[table["case"] == case].set_index("name")
    return table.assign(error=table["wrong"] * table["volume_ml"]).sort_values("error", ascending=False)


def picture(reader):
    """The large picture (y, x, RGB) at one pixel for each of the screen's."""
    address = reader.js("return document.getElementById('main-view').toDataURL()")
    return np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB")).astype(
        int
    )


def lettering(reader):
    """What is written on the large picture, each with its place as a share of the width and the height."""
    code = """const canvas = document.getElementById("main-view"), context = canvas.getContext("2d"), written = {};
        context.fillText = (text, x, y) => { written[text] = [x / canvas.clientWidth, y / canvas.clientHeight]; };
        page.viewer.draw();
        delete context.fillText;
        page.viewer.draw();
        return written;"""
    return reader.js(code)


def is_yellow(pixels):
    return (pixels[..., 0] > 150) & (pixels[..., 0] - pixels[..., 2] > 80) & (pixels[..., 1] > 130)


# She decides only what she sees, and never loses a decision.


def test_undo_takes_back_the_last_decision(she):
    first, second, *_ = she.column("findings", "Finding")
    she.press("a")
    for undo in ("u", "Control+z"):
        she.press("r")
        assert decided(she) == {first: "accept", second: "reject"}
        she.press(undo)
        assert decided(she) == {first: "accept"} and selected(she) == second
    she.press("Control+y")
    assert decided(she) == {first: "accept", second: "reject"}
    she.press("ArrowUp", "r", "u")
    assert decided(she) == {first: "accept", second: "reject"}


def test_a_double_click_or_a_held_key_is_one_decision(she):
    she.double_click("#reject")
    assert len(decided(she)) == 1
    she.look()
    she.hold("r", repeats=12, pause=0.05)
    assert len(decided(she)) == 2


def test_nothing_is_decided_before_it_is_drawn_or_while_it_is_out_of_view(she):
    is_blank = she.js("""for (const key of ["r", "r", "ArrowDown", "r", "ArrowRight", "r", "d"]) {
        dispatchEvent(new KeyboardEvent("keydown", { key }));
    }
    const canvas = document.getElementById("main-view");
    return !canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)""")
    assert is_blank and she.text("#tally").startswith("1 decided") and "checked" not in she.column("cases", "Done")
    she.look()
    while is_yellow(picture(she)).any():
        she.press("PageDown" if she.js("return page.viewer.focus[0]") < 5 else "PageUp")
    she.press("r")
    assert not decided(she) and "out of view" in she.text("#message") and is_yellow(picture(she)).any()


def test_decisions_outlive_a_rebuild_with_one_more_case(reader, root, tmp_path):
    def build(maps):
        nnunet_unc.combine(fakes.make_members(tmp_path, maps, affine=AFFINE), tmp_path / "out")
        return nnunet_unc.write_review(tmp_path / "out", root / "in", tmp_path / "review")

    reader.open(build({FIRST: MAPS[FIRST]})).press("r", "a")
    before, place = decided(reader), reader.text("#heading")
    reader.open(build({FIRST: MAPS[FIRST], "added": fakes.blobs(seed=5, offset=-8)}))
    assert reader.column("cases", "Case") == ["added", FIRST]
    assert len(before) == 2 and decided(reader) == before and reader.text("#heading") == place


def test_a_copy_or_a_second_result_starts_empty(she, root, page, tmp_path):
    she.press("r")
    hers = decided(she)
    she.open(shutil.copytree(page.parent, tmp_path / "copy") / "review.html")
    assert she.text("#tally") == "0 decided"
    she.press("a", "a")
    assert decided(she.open(page)) == hers

    twin = shutil.copytree(root / "out", tmp_path / "twin")
    she.leave()
    she.open(nnunet_unc.write_review(twin, root / "in", page.parent))
    assert she.text("#tally") == "0 decided" and "1 earlier decision " in she.text("#strays")
    she.press("a")
    assert fakes.table(she.save(tmp_path / "earlier.csv", "#save-strays"))["decision"].tolist() == ["reject"]
    she.leave()
    assert decided(she.open(nnunet_unc.write_review(root / "out", root / "in", page.parent))) == hers


def test_a_colleague_loads_her_file_and_goes_on(she, root, page, tmp_path, cli, caplog):
    first, second, third, *_ = she.column("findings", "Finding")
    she.write("#reader", "Ada")
    she.write("#note", '=A1, "odd"')
    she.press("r", "a")
    hers = she.save(tmp_path / "hers.csv")
    assert she.text("#tally") == "2 decided, saved"

    he = she.open(shutil.copytree(page.parent, tmp_path / "copy") / "review.html")
    he.load(hers)
    he.wait_for("document.getElementById('tally').textContent === '2 decided, saved'")
    he.look()
    assert decided(he) == {f"{first} ✎": "reject", second: "accept"} and selected(he) == third
    assert he.save(tmp_path / "again.csv").read_bytes() == hers.read_bytes()
    he.press("r", "ArrowUp", "ArrowUp", "r")
    his = he.save(tmp_path / "his.csv")

    cli("apply", "-i", root / "out", "--decisions", hers, "--decisions", his, "-o", tmp_path / "new")
    assert f"{FIRST}, {second} of lesion: accept in {hers}" in caplog.text
    he.load(hers)
    assert f"{FIRST}, {second}: reject here, accept by Ada" in he.answer("clear")
    assert decided(he) == {f"{first} ✎": "reject", third: "reject"}
    he.press("u")
    assert decided(he)[second] == "reject"


def test_loading_what_a_spreadsheet_saved_and_refusing_the_rest(she, tmp_path):
    path = tmp_path / "decisions.csv"
    path.write_text(
        f"My review;;\n\nDecision ;Case;LABEL;Kind;Number\nReject;{FIRST};Lesion;lesion;2,0\n;;;;\nmaybe;a;b;lesion;1"
    )
    she.load(path)
    assert "Line 6: “maybe” is no decision" in she.answer("close") and not decided(she)
    path.write_text(path.read_text().replace("maybe", "accept"))
    she.load(path)
    assert "Loaded 1 row, and left out 1" in she.answer("close") and decided(she) == {"lesion 2": "reject"}


def with_scan_code(page, scan, file_format=3):
    """Give a built page's check codes this scan part, or none for "", and give the page this format."""
    before, data, after = re.split(r'(?<=type="application/json">)(.*?)(?=</script>)', page.read_text("utf-8"))
    data = re.sub(r'("check":"v[0-9a-f]{10})[^"]*', rf"\1-{scan}" if scan else r"\1", data)
    data = json.dumps(json.loads(data) | {"format": file_format}, separators=(",", ":")).replace("<", "\\u003c")
    page.write_text(before + data + after, "utf-8")
    return page


def say_one_of_each_kind(reader, tmp_path):
    """Mark a missed lesion, write a note on the case, and decide a lesion and a candidate."""
    (tmp_path / "point.csv").write_text(f"{POINT_HEADER}{FIRST},lesion,missed,,,3,4,5,2\n")
    reader.load(tmp_path / "point.csv")
    reader.wait_for("document.querySelector('#points button')")
    reader.write("#case-note", "motion")
    for kind, key in {"lesion": "r", "candidate": "a", "": "ArrowDown"}.items():
        reader.choose("#kind", kind)
        reader.press(key)
    return what_was_said(reader)


def what_was_said(reader):
    return decided(reader), reader.js("return document.getElementById('case-note').value"), reader.texts("#points li")


def test_decisions_from_before_the_scans_code_still_load(reader, page, tmp_path):
    copy = shutil.copytree(page.parent, tmp_path / "copy") / "review.html"
    said = say_one_of_each_kind(reader.open(with_scan_code(page, "", file_format=2)), tmp_path)
    place = reader.text("#heading")
    old = fakes.table(reader.save(tmp_path / "format2.csv"))
    assert sorted(old["kind"]) == ["candidate", "case", "lesion", "missed"]
    new = old.assign(check=old["check"] + f"-{SCAN}", format=3)

    reader.open(with_scan_code(page, SCAN))
    assert what_was_said(reader) == said and reader.text("#heading") == place and reader.box("#strays")[3] == 0
    pd.testing.assert_frame_equal(fakes.table(reader.save(tmp_path / "format3.csv")), new)

    reader.open(with_scan_code(copy, SCAN))
    for name in ("format2.csv", "format3.csv"):
        reader.load(tmp_path / name)
        reader.wait_for("document.getElementById('tally').textContent.startsWith('2 decided')")
        assert what_was_said(reader) == said
        pd.testing.assert_frame_equal(fakes.table(reader.save(tmp_path / "again.csv")), new)
        reader.press("u")
    old.query("number > 0").loc[:, :"check"].to_csv(tmp_path / "format1.csv", index=False)
    reader.load(tmp_path / "format1.csv")
    reader.wait_for("document.getElementById('tally').textContent.startsWith('2 decided')")
    assert decided(reader) == said[0]
    new.assign(format=4).to_csv(tmp_path / "format4.csv", index=False)
    reader.load(tmp_path / "format4.csv")
    assert "format 4 needs a page from a later nnunet-unc" in reader.answer("close")


def test_decisions_on_another_scan_of_that_name_are_refused_and_kept(reader, page, tmp_path):
    said = say_one_of_each_kind(reader.open(with_scan_code(page, SCAN)), tmp_path)
    saved = fakes.table(reader.save(tmp_path / "hers.csv"))
    reader.open(with_scan_code(page, OTHER_SCAN))
    assert what_was_said(reader) == ({}, "", []) and "4 earlier decisions" in reader.text("#strays")

    saved.assign(check=f"v0000000000-{SCAN}").to_csv(tmp_path / "other mask too.csv", index=False)
    saved.assign(check=f"v0000000000-{OTHER_SCAN}").to_csv(tmp_path / "other mask only.csv", index=False)
    for name, is_other_scan in {"hers": True, "other mask too": True, "other mask only": False}.items():
        reader.load(tmp_path / f"{name}.csv")
        message = reader.answer("close")
        assert "Loaded 0 rows, and left out 4" in message and what_was_said(reader) == ({}, "", [])
        assert (f"The decisions on {FIRST} were made on another scan of that name" in message) == is_other_scan

    reader.press("a")
    (check,) = fakes.table(reader.save(tmp_path / "his.csv"))["check"]
    assert check.endswith(f"-{OTHER_SCAN}")
    assert what_was_said(reader.open(with_scan_code(page, SCAN))) == said


def test_a_missed_lesion_outside_the_image_is_named(she, tmp_path):
    (tmp_path / "point.csv").write_text(f"{POINT_HEADER}{FIRST},lesion,missed,,,999,999,999,2\n")
    she.load(tmp_path / "point.csv")
    she.wait_for("document.querySelector('#points button')")
    she.look()
    voxel = she.text("#cursor")
    she.click("#points button")
    assert she.text("#message") == "That point lies outside the image." and she.text("#cursor") == voxel


def test_reopening_says_what_is_not_saved_and_returns_to_her_place(she, page, tmp_path):
    she.press("ArrowRight", "r", "ArrowDown")
    place = she.text("#heading")
    she.open(page)
    assert she.text("#tally") == "1 decided, not yet saved" and she.text("#heading") == place
    she.save(tmp_path / "decisions.csv")
    assert she.open(page).text("#tally") == "1 decided, saved"


def test_two_tabs_lose_nothing_to_each_other(browser, page):
    with browsers.chromium(browser) as one:
        other = browsers.Chromium(one.page.context).open(page)
        one.open(page).press("r")
        other.wait_for("document.getElementById('tally').textContent.startsWith('1 decided')")
        other.press("ArrowRight", "a")
        assert one.open(page).text("#tally").startswith("2 decided")


def test_a_full_storage_is_announced_and_the_file_is_whole(she, tmp_path):
    assert she.box("#no-storage")[3] == 0
    she.js("Storage.prototype.setItem = () => { throw new Error('full'); }")
    she.press("r", "a")
    assert she.box("#no-storage")[3] > 0
    assert sorted(fakes.table(she.save(tmp_path / "decisions.csv"))["decision"]) == ["accept", "reject"]


def test_a_rebuild_under_an_open_page_asks_for_a_reload(she, root, page, tmp_path):
    she.press("r")
    other = fakes.make_members(tmp_path, dict.fromkeys(MAPS, MAPS[SECOND]), affine=AFFINE)
    old_pictures = {path.name: fakes.content(path) for path in page.parent.glob("pictures/*")}
    nnunet_unc.write_review(other[0], root / "in", page.parent)
    same_name = [path for path in page.parent.glob("pictures/*") if path.name in old_pictures]
    assert [path.name for path in same_name if fakes.content(path) != old_pictures[path.name]] == ["build.js"]
    she.wait_for("document.getElementById('rebuilt').open")
    she.tap("r")
    assert "reload" in she.text("#rebuilt h2") and she.text("#tally").startswith("1 decided")


def test_sorted_by_decision_a_key_goes_through_the_undecided_ones(she):
    she.choose("#kind", "lesion")
    lesions = she.column("findings", "Finding")
    she.press("r", "ArrowDown", "r", "ArrowUp")
    for _ in range(2):  # the rejected ones come first
        she.sort_by("findings", "Decision")
    she.look()
    she.press(*"a" * (len(lesions) + 1))
    assert decided(she) == dict.fromkeys(lesions, "accept") | dict.fromkeys([lesions[0], lesions[2]], "reject")
    assert selected(she) == "all decided"


def test_the_buttons_stay_put(she):
    def places():
        return [she.box(f"#{name}") for name in ("accept", "reject", "undo", "clear", "checked", "save", "main-view")]

    before = places()
    for key in ("2", "3", "r", "ArrowLeft", "ArrowRight", "ArrowRight", "ArrowRight"):
        she.press(key)
        assert places() == before
    assert she.js("return [innerWidth, document.documentElement.scrollWidth]") == [1366, 1366]


def test_enter_leaves_a_filter(she):
    she.write("#search", "CAL")
    she.look()
    she.press("r")
    assert she.js("return document.getElementById('search').value") == "CAL"
    assert she.text("#heading").startswith("calm") and list(decided(she).values()) == ["reject"]


# Her time goes where it counts.


def test_ranking_progress_and_the_order_of_the_cases(she, root, tmp_path):
    triage = nnunet_unc.triage(root / "out", tmp_path / "triage")
    assert she.column("cases", "Case") == triage["case"].tolist() == [FIRST, SECOND, "calm", "none"]
    assert "±" not in she.text("main") and "interval" not in she.text("main")
    findings = expected_findings(root, FIRST)
    assert she.column("findings", "Finding") == findings.index.tolist()
    assert [float(text) for text in she.column("findings", "LSU")] == pytest.approx(findings["lsu"], abs=0.0051)
    assert f"{findings['votes'].iloc[0]} of 4 members" in she.text("#facts")
    (x, y, z), (kind, number) = map(int, she.text("#cursor").split()), selected(she).split()
    assert fakes.load(root / f"out/{kind}s/lesion/{FIRST}.nii.gz")[z - 1, y - 1, x - 1] == int(number)

    she.press("r", "a")
    dealt_with = findings["error"].iloc[:2].sum()
    total = sum(expected_findings(root, case)["error"].sum() for case in (FIRST, f"'{SECOND}", "calm"))
    assert f"This case: {dealt_with / findings['error'].sum():.0%}" in she.text("#case-progress")
    assert f"All cases: {dealt_with / total:.0%}" in she.text("#all-progress")
    she.choose("#rank-by", "count")
    assert she.column("findings", "Finding") == findings["wrong"].sort_values(ascending=False).index.tolist()
    assert f"This case: {findings['wrong'].iloc[:2].sum() / findings['wrong'].sum():.0%}" in she.text("#case-progress")


def test_groups_marks_notes_and_points_reach_the_masks_and_the_table(she, root, tmp_path):
    findings = expected_findings(root, FIRST)
    small = findings.index[findings["voxels"] <= 3].tolist()
    she.write("#max-voxels", "3")
    she.look()
    she.press("a")
    she.click("#decide-group")
    she.answer("reject")
    assert decided(she) == dict.fromkeys(small, "reject") | {small[0]: "accept"}
    she.press("u")
    assert decided(she) == {small[0]: "accept"}
    she.press("Control+y", "ArrowDown")
    voxel = [int(index) for index in she.text("#cursor").split()]
    she.press("m")
    x, y = she.js("""const { main, focus } = page.viewer, { left, top } = main.canvas.getBoundingClientRect();
        return [left + main.x(focus[2] + 0.5), top + main.y(focus[1] + 0.5)].map(Math.round)""")
    she.click_at(x, y)
    she.write("#points input", "<i>")
    she.write("#case-note", "@all")
    she.press("d", "x")
    assert she.column("cases", "Done")[:2] == ["checked", "unusable"] and she.text("#heading").startswith("calm")

    saved = fakes.table(she.save(tmp_path / "decisions.csv"))
    (point,) = saved[saved["kind"] == "missed"].itertuples()
    assert [point.i, point.j, point.k] == voxel
    assert [point.x, point.y, point.z] == pytest.approx(AFFINE[:3] @ [*np.subtract(voxel, 1), 1], abs=0.01)
    assert set(saved["case"]) == {FIRST, f"'{SECOND}"} and set(saved["note"].dropna()) == {"<i>", "'@all"}
    nnunet_unc.apply(root / "out", tmp_path / "new", decisions=tmp_path / "decisions.csv")
    expected = fakes.load(root / f"out/{FIRST}.nii.gz")
    for name, decision in [(small[0], "accept"), *((name, "reject") for name in small[1:])]:
        kind, number = name.split()
        expected[fakes.load(root / f"out/{kind}s/lesion/{FIRST}.nii.gz") == int(number)] = decision == "accept"
    np.testing.assert_array_equal(fakes.load(tmp_path / f"new/{FIRST}.nii.gz"), expected)


def test_a_calibration_gives_the_chances_and_triage_the_reasons(reader, calibrated):
    reader.open(calibrated / "review/review.html")
    triage, cases = fakes.table(calibrated / "triage/triage.csv"), fakes.table(calibrated / "new/cases.csv")
    assert reader.column("cases", "Case") == triage["case"].tolist()
    assert reader.column("cases", "Triage") == triage["verdict"].tolist()
    case = triage.iloc[0]
    assert reader.text("#reasons") == case["reasons"]
    low, high = cases.set_index("case").loc[case["case"], ["volume_low_ml", "volume_high_ml"]]
    assert f"ml (90% interval {low:.2g} to {high:.2g})" in reader.text("#volumes")
    reader.choose("#kind", "lesion")
    lesions = fakes.table(calibrated / "new/lesions.csv").query("case == @case.case").set_index("lesion")
    errors = (1 - lesions["p_real"]) * lesions["voxels"]
    order = [int(name.split()[1]) for name in reader.column("findings", "Finding")]
    assert errors[order].tolist() == pytest.approx(sorted(errors, reverse=True), rel=1e-3)
    assert f"Real: {lesions['p_real'][order[0]]:.0%} (calibrated)" in reader.text("#facts")


def test_p_real_ranks_candidates_and_the_expected_dice_orders_the_cases(reader, root, tmp_path):
    result = shutil.copytree(root / "out", tmp_path / "out")
    rng = np.random.default_rng(0)
    p_real = {}
    for case, expected_dice in {"calm": 0.2, FIRST: 0.9, SECOND: 0.5, "none": None}.items():
        record = json.loads((result / f"members/{case}.json").read_text())
        tables = record["tables"]["lesion"]
        tables["cases"]["expected_dice"] = [expected_dice]
        for kind in ("lesion", "candidate"):
            values = rng.permutation(90)[: len(tables[f"{kind}s"]["voxels"])] / 100 + (kind == "lesion") / 500
            tables[f"{kind}s"]["p_real"] = values.tolist()
            p_real |= {(case, f"{kind} {number}"): value for number, value in enumerate(values, 1)}
        (result / f"members/{case}.json").write_text(json.dumps(record))
    reader.open(nnunet_unc.write_review(result, root / "in", tmp_path / "review"))
    assert reader.column("cases", "Case") == ["none", "calm", SECOND, FIRST]
    assert reader.column("cases", "Exp. Dice") == ["", "0.20", "0.50", "0.90"]
    reader.press("ArrowRight", "ArrowRight")
    reader.choose("#rank-by", "count")
    real = {name: value for (case, name), value in p_real.items() if case == SECOND}
    wrong = {name: value if name.startswith("candidate") else 1 - value for name, value in real.items()}
    assert reader.column("findings", "Finding") == sorted(wrong, key=wrong.get, reverse=True)
    reader.choose("#kind", "candidate")
    assert f"Real: {real[selected(reader)]:.0%} (calibrated)" in reader.text("#facts")

    nnunet_unc.export(result, tmp_path / "slicer", format="slicer", max_doubtful=200)
    points = json.loads((tmp_path / f"slicer/{SECOND}.mrk.json").read_text())["markups"][0]["controlPoints"]
    shown = [float(re.search(r"p_real ([\d.]+)", p["description"])[1]) for p in points if "Not in" in p["description"]]
    assert shown and sorted(shown) == sorted(v for name, v in real.items() if "candidate" in name and v >= 0.1)


@pytest.mark.parametrize(
    ("method", "estimate", "caution"),
    [
        (None, "mean probability, not calibrated", "Without a calibration"),
        ("none", "mean probability, not recalibrated", "Without a recalibration"),
        ("platt", "mean calibrated probability", None),
    ],
)
def test_the_page_says_what_a_chance_without_p_real_is(reader, calibrated, tmp_path, method, estimate, caution):
    result = calibrated / "out"
    if method:
        content = json.loads((calibrated / "fit.json").read_text())
        content["labels"]["lesion"] = {"recalibration": {"method": method, "slope": 0.5}, "threshold": 0.5}
        (tmp_path / "fit.json").write_text(json.dumps(content))
        result = tmp_path / "new"
        nnunet_unc.apply(calibrated / "out", result, calibration=tmp_path / "fit.json")
    nnunet_unc.write_review(result, calibrated / "in", tmp_path / "review")
    reader.open(tmp_path / "review/review.html")
    for kind in ("lesion", "candidate"):
        reader.choose("#kind", kind)
        case, _, finding = reader.text("#heading").partition(" · ")
        means = fakes.table(result / f"{kind}s.csv").set_index(["case", kind])["mean_probability"]
        assert f"Real: {means[case, int(finding.split()[1])]:.0%} ({estimate})" in reader.text("#facts")
    progress = reader.js("return document.getElementById('all-progress').outerHTML")
    assert caution in progress if caution else "Without" not in progress


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    root = tmp_path_factory.mktemp("calibrated")
    maps = {f"c{seed}": fakes.blobs(3, seed=seed, offset=-4.5) for seed in range(12)}
    nnunet_unc.combine(fakes.make_members(root, {case: maps[case][:2] for case in maps}), root / "out")
    for case, members in maps.items():
        fakes.save(root / f"labels/{case}.nii.gz", (members[2] > 0.7).astype(np.uint8))
    nnunet_unc.calibrate(root / "out", root / "labels", root / "fit.json", held_out=True)
    nnunet_unc.apply(root / "out", root / "new", calibration=root / "fit.json")
    nnunet_unc.triage(root / "new", root / "triage", min_dice=0.95)
    images = fakes.make_images(root / "in", maps, shape=SHAPE)
    nnunet_unc.write_review(root / "new", images, root / "review", triage=root / "triage")
    return root


# She can see it.


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    """Two pages of one head of 40 x 20 x 30 mm, stored in two axis orders.

    Its right, front and top corner is bright, and holds a lesion of one voxel that is brighter than all else.
    """
    root = tmp_path_factory.mktemp("phantoms")
    image, lesion = np.full((10, 20, 40), 50, np.float32), np.zeros((10, 20, 40))
    image[5:, 10:, 20:], image[0, 0], image[7, 15, 30], lesion[7, 15, 30] = 100, 0, 150, 0.9
    pages, affine = [], np.diag([1, 1, 3, 1])
    for number, orientation in enumerate([[(0, 1), (1, 1), (2, 1)], [(2, -1), (0, -1), (1, 1)]]):
        fakes.reorient(fakes.save(root / f"in{number}/a_0000.nii.gz", image, affine), orientation)
        fakes.reorient(stored := fakes.save(root / "lesion.nii.gz", lesion, affine), orientation)
        stock = fakes.make_stock_folder(
            root / f"s{number}", {"a": fakes.load(stored)}, affine=nibabel.load(stored).affine
        )
        pages.append(nnunet_unc.write_review(stock, root / f"in{number}", root / f"review{number}"))
    return pages


def extent(mask):
    """The middle (x, y) of a mask on the picture, as shares of the picture, and its width over its height."""
    rows, columns = np.nonzero(mask)
    return np.array([columns.mean() / mask.shape[1], rows.mean() / mask.shape[0]]), np.ptp(columns) / np.ptp(rows)


def brightest_patch(reader):
    """The brightest patch of even grey on the large picture, as a mask and a value. Letters are too thin to count."""
    grey = picture(reader)[..., 2]
    value = ndimage.minimum_filter(grey, 7).max()
    return ndimage.binary_opening(grey == value, np.ones((7, 7))), value


def test_the_marks_name_the_sides_in_any_axis_order(reader, phantoms):
    for page, voxel in zip(phantoms, ("31 16 8", "5 8 10"), strict=True):
        reader.open(page).press("o", "i")
        assert reader.text("#cursor") == voxel and "RAS 30, 15, 21 mm" in reader.text("#facts")
        assert "axial 8/10" in lettering(reader)
        for (left, right, top, bottom), aspect in (("RLAP", 20 / 10), ("RLSI", 20 / 15), ("APSI", 10 / 15)):
            reader.press("f")
            grey, written = picture(reader)[..., 0], lettering(reader)
            middle, shape = extent(ndimage.binary_opening(grey > 90, np.ones((7, 7))))
            assert (middle < 0.45).all() and shape == pytest.approx(aspect, rel=0.03)
            assert written[left][0] < 0.1 < 0.9 < written[right][0] and written[top][1] < 0.1 < 0.9 < written[bottom][1]
            reader.press("v")


def test_one_voxel_is_neither_clipped_nor_hidden(reader, phantoms):
    reader.open(phantoms[0]).press("i")
    outlined = picture(reader)
    reader.press("o")
    plain = picture(reader)
    lesion, grey = brightest_patch(reader)
    assert 230 < grey < 250 and extent(lesion)[1] == pytest.approx(1, abs=0.1)
    rows, columns = np.nonzero(lesion)
    inside = slice(rows.min() + 1, rows.max()), slice(columns.min() + 1, columns.max())
    np.testing.assert_array_equal(outlined[inside], plain[inside])
    assert extent(is_yellow(outlined))[0] == pytest.approx(extent(lesion)[0], abs=0.005)


def test_slices_zoom_window_and_layers(reader, phantoms):
    reader.open(phantoms[0])
    _, _, width, height = reader.box("#main-view")
    assert min(width, height) > 500 and reader.texts("#outline-legend > span")[0] == "selected"
    reader.wheel("#main-view", 120)
    reader.wait_for("document.getElementById('slice').value === '7'")
    assert "axial 7/10" in lettering(reader) and not is_yellow(picture(reader)).any()
    reader.press("PageUp", "i")
    area = brightest_patch(reader)[0].sum()
    reader.press(*"+++++")
    assert np.sqrt(brightest_patch(reader)[0].sum() / area) == pytest.approx(1.25**5, rel=0.1)
    x, y = reader.middle("#main-view")
    before, _ = extent(is_yellow(picture(reader)))
    reader.drag((x, y), (x - 40, y), "left")
    assert (extent(is_yellow(picture(reader)))[0] - before) * width == pytest.approx([-40, 0], abs=1.5)

    reader.write("#level", "100")
    reader.write("#width", "400")
    assert np.median(picture(reader)) == pytest.approx(127.5, abs=1)
    reader.drag((x, y), (x, y + 50), "right")
    assert np.median(picture(reader)) == pytest.approx(127.5 - 255 * 50 / 250, abs=1)
    image = picture(reader)
    reader.press("3")
    assert reader.text("#bar").split() == ["entropy", "0", "0.69"] and (picture(reader) != image).any()


def test_several_labels_and_channels(reader, tmp_path):
    heads = np.zeros((3, 20, 20, 20))
    heads[1, 4:12, 4:12, 4:12], heads[2, 6, 14:16, 14:16] = 0.99, 0.6
    heads[0] = 1 - heads.sum(axis=0)
    stock = fakes.make_stock_folder(tmp_path / "stock", {"a": heads}, fakes.CLASSES)
    fakes.describe(stock, dataset=fakes.dataset_json(fakes.CLASSES) | {"channel_names": {"0": "CT", "1": "PET"}})
    ramp = np.broadcast_to(np.arange(20, dtype=np.int16), (20, 20, 20))
    for channel, image in enumerate([100 * ramp - 1000, ramp.transpose(0, 2, 1)]):
        fakes.save(tmp_path / f"in/a_{channel:04d}.nii.gz", image)
    reader.open(nnunet_unc.write_review(stock, tmp_path / "in", tmp_path / "review", channel=1))
    assert reader.column("findings", "Finding") == ["liver lesion 1", "tumour lesion 1"]
    assert picture(reader)[150, 100, 0] > picture(reader)[450, 100, 0] == picture(reader)[450, 200, 0]
    reader.press("c")
    assert picture(reader)[150, 100, 0] == picture(reader)[200, 100, 0] > picture(reader)[150, 500, 0]
    reader.choose("#preset", "lung")
    assert reader.js("return [level.value, width.value]") == ["-600", "1500"]
    reader.choose("#label", "tumour")
    reader.press("r")
    nnunet_unc.apply(stock, tmp_path / "new", decisions=reader.save(tmp_path / "decisions.csv"))
    np.testing.assert_array_equal(fakes.load(tmp_path / "new/a.nii.gz"), heads[1] > 0)


def test_a_colour_picture(reader, tmp_path):
    probability, colours = np.zeros((1, 30, 40), np.float32), np.zeros((30, 40, 3), np.uint8)
    probability[0, 5:8, 30:33], colours[:15, :, 0], colours[15:, :, 2] = 0.8, 200, 200
    stock = tmp_path / "stock"
    fakes.describe(stock, fakes.plans_json("NaturalImage2DIO"), fakes.dataset_json(channels=3, ending=".png"))
    np.savez(stock / "a.npz", probabilities=np.stack([1 - probability, probability]))
    PIL.Image.fromarray((probability[0] > 0.5).astype(np.uint8)).save(stock / "a.png")
    (tmp_path / "in").mkdir()
    PIL.Image.fromarray(colours).save(tmp_path / "in/a_0000.png")
    reader.open(nnunet_unc.write_review(stock, tmp_path / "in", tmp_path / "review"))
    shown = picture(reader)
    assert shown[200, 100].argmax() == 0 and shown[450, 100].argmax() == 2 and not lettering(reader)
    (x, y), _ = extent(is_yellow(shown))
    assert x == pytest.approx(31.5 / 40, abs=0.01) and y < 0.4
    assert (
        reader.text("#cursor") == "32 7 1" and "9 voxels" in reader.text("#facts") and " ml" not in reader.text("main")
    )
    reader.press("v", "PageDown", "r")
    nnunet_unc.apply(stock, tmp_path / "new", decisions=reader.save(tmp_path / "decisions.csv"))
    assert not np.asarray(PIL.Image.open(tmp_path / "new/a.png")).any()


def test_without_its_pictures_the_page_says_so_and_decides_nothing(reader, page):
    shutil.rmtree(page.parent / "pictures")
    reader.open(page, wait=False).wait_for("document.getElementById('message').textContent.includes('missing')")
    reader.tap("r")
    assert reader.text("#tally") == "0 decided"
