"""References and other masks mean the same however a viewer or a painting program saved them."""

import gzip
import struct
import zlib

import fakes
import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk

from nnunet_unc.errors import UserError
from nnunet_unc.io.nnunet.dataset import Dataset

AFFINE = fakes.oblique((1, 1.5, 2))
LIVER, TUMOUR = np.zeros((2, 8, 10, 12), np.uint8)
LIVER[1:6, 2:9, 3:10] = 1
TUMOUR[2:4, 3:5, 4:8] = 1
ORGANS = LIVER + TUMOUR
CROP = np.s_[1:6, 2:9, 3:10]


def save_as_slicer(path, layers, segments, start=(0, 0, 0), affine=AFFINE):
    """Write layers (z, y, x) whose first voxel is at the index `start`. A segment is a name, a layer and a value."""
    voxels = np.stack(layers, axis=-1).astype(np.uint8)
    lps = np.diag([-1, -1, 1, 1]) @ affine
    vectors = [f"({','.join(map(repr, vector.tolist()))})" for vector in [*lps[:3, :3].T, lps[:3] @ [*start[::-1], 1]]]
    sizes, directions, kinds = [*voxels.shape[2::-1]], vectors[:3], ["domain"] * 3
    if len(layers) > 1:
        sizes, directions, kinds = [len(layers), *sizes], ["none", *directions], ["list", *kinds]
    lines = [
        *("NRRD0004", "type: unsigned char", f"dimension: {len(sizes)}", "space: left-posterior-superior"),
        *(f"sizes: {' '.join(map(str, sizes))}", f"space directions: {' '.join(directions)}"),
        *(f"kinds: {' '.join(kinds)}", "encoding: gzip", f"space origin: {vectors[3]}"),
        "Segmentation_MasterRepresentation:=Binary labelmap",
    ]
    for number, (name, layer, value) in enumerate(segments):
        lines += [f"Segment{number}_ID:=Segment_{number + 1}", f"Segment{number}_Name:={name}"]
        if value is not None:
            lines += [f"Segment{number}_LabelValue:={value}", f"Segment{number}_Layer:={layer}"]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes("\n".join([*lines, "", ""]).encode() + gzip.compress(voxels.tobytes()))


@pytest.fixture
def read(tmp_path):
    """Reads the mask of the case `a` from tmp_path/masks, for a NIfTI model with these labels."""

    def read_mask(labels, reader="SimpleITKIO", binary=False):
        fakes.describe(tmp_path, fakes.plans_json(reader), fakes.dataset_json(labels))
        dataset = Dataset.read(tmp_path)
        grid = dataset.reader.format.grid(fakes.save(tmp_path / "a.nii.gz", ORGANS, AFFINE))
        path = dataset.masks(tmp_path / "masks")["a"]
        return dataset.read_binary_mask(path, grid) if binary else dataset.read_mask(path, grid)

    return read_mask


@pytest.mark.parametrize(
    ("labels", "layers", "segments", "expected"),
    [
        (fakes.CLASSES, [2 * LIVER - TUMOUR], [("Tumour", 0, 1), ("liver", 0, 2)], ORGANS),
        (fakes.CLASSES, [TUMOUR, LIVER], [("tumour", 0, 1), ("liver", 1, 1)], ORGANS),
        (fakes.CLASSES, [TUMOUR, LIVER], [("tumour", 0, None), ("liver", 1, None)], ORGANS),
        (fakes.CLASSES, [ORGANS], [("Segment_1", 0, 1), ("Segment_2", 0, 2)], ORGANS),
        (fakes.CLASSES, [TUMOUR], [("tumour", 0, 1), ("never drawn", 0, 2)], 2 * TUMOUR),
        (fakes.LESION, [3 * TUMOUR], [("Läsion", 0, 3)], TUMOUR),
        (fakes.LESION, [ORGANS], [("lesion_1", 0, 1), ("Lesion2", 0, 2)], LIVER),
        (fakes.LESION, [TUMOUR, LIVER], [("lesion", 0, 1), ("background", 1, 1)], TUMOUR),
        (fakes.REGIONS, [TUMOUR, LIVER], [("enhancing", 0, 1), ("whole", 1, 1)], LIVER + 2 * TUMOUR),
        ({**fakes.LESION, "ignore": 2}, [2 * LIVER - TUMOUR], [("ignore", 0, 1), ("lesion", 0, 2)], ORGANS),
    ],
)
def test_slicer_segments_count_by_name(labels, layers, segments, expected, read, tmp_path):
    save_as_slicer(tmp_path / "masks/a.seg.nrrd", [layer[CROP] for layer in layers], segments, start=(1, 2, 3))
    np.testing.assert_array_equal(read(labels), expected)
    np.testing.assert_array_equal(read(labels, "NibabelIO", binary=True), np.any(layers, axis=0))


def test_slicer_files_that_are_empty_padded_or_in_another_axis_order(read, tmp_path):
    path, segments = tmp_path / "masks/a.nii.gz.seg.nrrd", [("lesion", 0, 1)]
    save_as_slicer(path, [np.zeros((1, 1, 1))], segments, affine=np.eye(4))
    np.testing.assert_array_equal(read(fakes.LESION), 0 * TUMOUR)
    save_as_slicer(path, [np.pad(TUMOUR, 1)], segments, start=(-1, -1, -1))
    np.testing.assert_array_equal(read(fakes.LESION), TUMOUR)
    for part in (np.s_[:, :, :], np.s_[2:9, 3:7, 1:5]):
        turned = nibabel.Nifti1Image(TUMOUR.T, AFFINE).slicer[part].as_reoriented([(2, -1), (0, 1), (1, -1)])
        save_as_slicer(path, [np.asarray(turned.dataobj).T], segments, affine=turned.affine)
        np.testing.assert_array_equal(read(fakes.LESION), TUMOUR)


@pytest.mark.parametrize(
    ("layers", "segments", "start", "message"),
    [
        ([ORGANS], [("liver", 0, 1), ("cyst", 0, 2)], (0, 0, 0), "'cyst', which is none of the labels"),
        ([LIVER, TUMOUR], [("Segment_1", 0, 1), ("Segment_2", 1, 1)], (0, 0, 0), "'Segment_2', which is none"),
        ([ORGANS], [("liver", 0, 1)], (0, 0, 0), "the value 2, which none of its segments has"),
        ([TUMOUR, LIVER], [("liver", 0, 1), ("tumour", 1, 1)], (0, 0, 0), "'liver' lies wholly within"),
        ([LIVER[CROP]], [("liver", 0, 1)], (1, 2, 3.5), "is not on the grid"),
        ([LIVER[CROP]], [("liver", 0, 1)], (4, 2, 3), "is not on the grid"),
    ],
)
def test_slicer_files_that_leave_doubt_are_refused(layers, segments, start, message, read, tmp_path):
    save_as_slicer(tmp_path / "masks/a.seg.nrrd", layers, segments, start)
    with pytest.raises(UserError, match=message):
        read(fakes.CLASSES)


def test_a_plain_nrrd_may_be_cropped_but_not_shifted(read, tmp_path):
    whole, path = sitk.ReadImage(fakes.save(tmp_path / "whole.nii", ORGANS, AFFINE)), tmp_path / "masks/a.nrrd"
    path.parent.mkdir()
    sitk.WriteImage(whole[CROP[::-1]], path)
    np.testing.assert_array_equal(read(fakes.CLASSES), ORGANS)
    whole.SetOrigin(whole.TransformIndexToPhysicalPoint((1, 0, 0)))
    sitk.WriteImage(whole, path)
    with pytest.raises(UserError, match="is not on the grid"):
        read(fakes.CLASSES)


SHAPE, CLASSES = LIVER[2], ORGANS[2]
ONES = np.ones_like(SHAPE)


def picture(*channels):
    return PIL.Image.fromarray(np.dstack(channels).squeeze().astype(np.uint8))


def with_palette(indices, *colours, **info):
    image = PIL.Image.fromarray(indices)
    image.putpalette(np.ravel(colours).tolist())
    image.info.update(info)
    return image


def read_png(folder, labels):
    fakes.describe(folder, fakes.plans_json("NaturalImage2DIO"), fakes.dataset_json(labels, ending=".png"))
    dataset = Dataset.read(folder)
    return dataset.read_mask(folder / "a.png", dataset.reader.format.grid(folder / "a.png"))[0]


PICTURES = {
    "black on transparent": (picture(*[0 * ONES] * 3, 255 * SHAPE), SHAPE),
    "white on transparent": (picture(*[255 * ONES] * 3, 255 * SHAPE), SHAPE),
    "red on transparent": (picture(255 * SHAPE, 0 * ONES, 0 * ONES, 255 * SHAPE), SHAPE),
    "half-transparent red": (picture(255 * ONES, 0 * ONES, 0 * ONES, 128 * SHAPE), SHAPE),
    "grey and alpha": (picture(0 * ONES, 255 * SHAPE), SHAPE),
    "an empty layer": (picture(*[255 * ONES] * 3, 0 * ONES), 0 * SHAPE),
    "opaque black": (picture(*[0 * ONES] * 3, 255 * ONES), 0 * SHAPE),
    "opaque white on black": (picture(*[255 * SHAPE] * 3, 255 * ONES), SHAPE),
    "red on black": (picture(255 * SHAPE, 0 * ONES, 0 * ONES), SHAPE),
    "one bit": (PIL.Image.fromarray(SHAPE > 0), SHAPE),
    "white in 16 bits": (PIL.Image.fromarray(SHAPE * np.uint16(65535)), SHAPE),
    "white first in the palette": (with_palette(1 - SHAPE, (255, 255, 255), (0, 0, 0)), SHAPE),
    "red first in the palette": (with_palette(1 - SHAPE, (255, 0, 0), (0, 0, 0)), SHAPE),
    "transparent in the palette": (with_palette(1 - SHAPE, (0, 0, 0), (0, 0, 0), transparency=1), SHAPE),
    "empty, with a colour table": (with_palette(0 * SHAPE, (255, 255, 255), (255, 0, 0)), 0 * SHAPE),
    "labels in 16 bits": (PIL.Image.fromarray(CLASSES.astype(np.uint16)), CLASSES),
    "labels as palette indices": (with_palette(CLASSES, (0, 0, 0), (128, 0, 0), (0, 128, 0)), CLASSES),
    "labels as palette greys": (with_palette(2 - CLASSES, (2, 2, 2), (1, 1, 1), (0, 0, 0)), CLASSES),
    "labels on transparent": (picture(*[np.where(SHAPE, CLASSES, 255)] * 3, 255 * SHAPE), CLASSES),
    "labels in the alpha channel": (picture(*[0 * ONES] * 3, CLASSES), CLASSES),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_a_png_mask_is_what_a_viewer_shows(kind, tmp_path):
    image, expected = PICTURES[kind]
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_png(tmp_path, fakes.CLASSES if expected.max() > 1 else fakes.LESION), expected)


def test_png_masks_that_leave_doubt_are_refused(tmp_path):
    picture(255 * SHAPE, 255 * TUMOUR[2], 0 * ONES).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="several colours"):
        read_png(tmp_path, fakes.CLASSES)
    one_pixel = [
        (b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(b"\0" + b"\0\1" * 3)),
    ]
    chunks = [
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in [*one_pixel, (b"IEND", b"")]
    ]
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    with pytest.raises(UserError, match="several channels of 16 bits"):
        read_png(tmp_path, fakes.CLASSES)
