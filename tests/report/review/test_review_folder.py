"""The ranking, and what `review` writes."""

import base64
import json
import zlib

import fakes
import numpy as np
import pandas as pd
import pytest

import nnunet_unc
from nnunet_unc.io.images.grid import Grid, Reorientation
from nnunet_unc.io.images.planes import Plane
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.report.review import pictures
from nnunet_unc.uncertainty.findings import Assessment, Findings
from nnunet_unc.uncertainty.ranking import chance_of_being_wrong, rank_findings


@pytest.mark.parametrize(
    ("shape", "spacing", "axis"),
    [
        ((8, 8, 8), (1, 1.1, 1), 0),  # about cubic
        ((8, 8, 8), (1, 1, 1.5), 2),
        ((8, 8, 8), (0.5, 5, 0.5), 1),
        ((8, 8, 8), (0.4, 1, 1), 0),  # no axis is the coarsest
        ((8, 8, 1), (1, 1, 1), 2),  # a single sagittal slice
    ],
)
def test_pictures_show_the_acquired_plane(shape, spacing, axis, tmp_path):
    affine = np.eye(4)[[2, 1, 0, 3]] * [*spacing, 1]
    assert Plane.sharpest(Grid(shape, affine, physical=True, path=tmp_path)).axis == axis


def test_the_ranking_by_hand():
    def findings(**columns):
        table = pd.DataFrame(columns).assign(lsu=0.3)
        return Findings(None, table.set_axis(table.index + 1))

    lesions = findings(voxels=[1, 100, 20], mean_probability=[0.5, 0.99, 0.75])
    assessment = Assessment(lesions, findings(voxels=[10], mean_probability=[0.4]), {})
    ranked = rank_findings(assessment)
    assert ranked["expected_error"].tolist() == pytest.approx([5, 4, 1, 0.5])
    assert ranked[["kind", "number"]].to_numpy().tolist() == [
        ["lesion", 3],
        ["candidate", 1],
        ["lesion", 2],
        ["lesion", 1],
    ]
    assert rank_findings(assessment, "count")["voxels"].tolist() == [1, 10, 20, 100]
    lesions.table["p_real"] = [0.1, 0.9, 0.9]
    assert rank_findings(assessment)["expected_error"].tolist() == pytest.approx([10, 4, 2, 0.9])
    plain_masks = pd.DataFrame({"mean_probability": np.nan, "lsu": [0.2, np.nan]})
    assert chance_of_being_wrong(plain_masks, "lesion") == pytest.approx([0.2, 0.5])


def unpack(folder, volume, shape):
    """Read a volume back as the page does."""
    parts = []
    for name in volume["files"]:
        script = (folder / f"{name}.js").read_text()
        content = zlib.decompress(base64.b64decode(json.loads(script[script.index("{") : script.rindex(")")])["bytes"]))
        planes = np.frombuffer(content, np.uint8).reshape(volume["bytesPerVoxel"], -1).astype(np.int64)
        parts += sum(plane << (8 * byte) for byte, plane in enumerate(planes)).tolist()
    whole = np.zeros(shape)
    box = tuple(slice(start, start + size) for start, size in zip(volume["origin"], volume["shape"], strict=True))
    whole[box] = np.reshape(parts, volume["shape"])
    return whole


def test_what_the_pictures_keep(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "VOXELS_PER_FILE", 1000)
    shape = (12, 22, 20)
    writer = pictures.PictureWriter(tmp_path, "a", Reorientation(shape))

    def shown(image):
        volume = writer.image(image)
        json.dumps(volume, allow_nan=False)
        return volume["offset"] + volume["step"] * unpack(tmp_path, volume, shape)

    whole_numbers = (5000 * fakes.noise()).astype(np.int16)
    whole_numbers[0, 0, :2] = -32768, 32767
    np.testing.assert_array_equal(shown(whole_numbers), whole_numbers)
    np.testing.assert_array_equal(shown(np.full(shape, 7, np.uint8)), 7)
    floats = 1e-6 * fakes.noise()
    floats[0, 0, :4] = np.nan, np.inf, -np.inf, 1e30
    np.testing.assert_allclose(shown(floats)[1:], floats[1:], rtol=0, atol=1e-9)
    assert np.isfinite(shown(np.full(shape, np.nan))).all()


@pytest.mark.parametrize("outside", [0, 0.1])
def test_a_box_lands_in_its_place_in_any_axis_order(outside, tmp_path):
    shape, box = (12, 22, 20), (slice(1, 7), slice(2, 18), slice(5, 19))
    frame = Reorientation(shape, (2, 0, 1), (True, False, True))
    writer = pictures.PictureWriter(tmp_path, "a", frame)
    variance = BoxedMap(shape, box, np.pad(fakes.blobs(1, (3, 13, 11))[0] / 4, (1, 2)), outside)
    shown = unpack(tmp_path, writer.map(variance, 0.25), frame.shape) / 1020
    np.testing.assert_allclose(shown, frame.view(variance.dense()), atol=0.501 / 1020)
    numbers = BoxedMap(shape, box, (variance.values * 1e7).astype(np.uint32))
    np.testing.assert_array_equal(unpack(tmp_path, writer.numbers(numbers), frame.shape), frame.view(numbers.dense()))


def test_the_folder_follows_the_images_and_not_the_findings(tmp_path):
    shape, sizes = (10, 100, 40), {}
    images = fakes.make_images(tmp_path / "in", ["a"], shape=shape)
    for name, step in {"one": 100, "5000": 2}.items():
        probability = np.full(shape, 0.001)
        probability[::step, ::step, ::step] = 0.8
        stock = fakes.make_stock_folder(tmp_path / name, {"a": probability})
        folder = nnunet_unc.write_review(stock, images, tmp_path / f"review {name}").parent
        sizes[name] = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert sizes["5000"] - sizes["one"] < 5000 * 30 and sizes["5000"] < 400_000


def test_a_missing_image_is_named(tmp_path, cli):
    stock = fakes.make_stock_folder(tmp_path / "stock", dict.fromkeys(["a", "<script>"], fakes.blobs(1)[0]))
    images = fakes.make_images(tmp_path / "in", ["a"], shape=(10, 24, 22))
    review = ["review", "-i", stock, "--images", images, "-o", tmp_path / "review"]
    assert "has no image <script>_0000.nii.gz" in cli(*review, status=1)
    assert "Check --images and --channel" in cli(*review, "--channel", 1, status=2)
    assert "failed: &lt;script&gt;" in (tmp_path / "review/review.html").read_text()
