"""Every image format is written and read whole, with its geometry, or the failure is named."""

import errno
import itertools
import os
import signal
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path

import fakes
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from scipy.spatial.transform import Rotation

from nnunet_unc.errors import DamagedFileError, UserError, wrap_read_errors
from nnunet_unc.io.images.grid import Grid, alignment, reverse_axes
from nnunet_unc.io.images.medical import Itk
from nnunet_unc.io.images.pictures import TiffStack
from nnunet_unc.io.nnunet import npz
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.readers import Reader

AFFINE = fakes.oblique((1, 1.5, 2))
LATIN_1 = os.fsdecode(b"M\xfcller")
FORMATS = [
    *(("SimpleITKIO", ending) for ending in (".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd", ".gipl")),
    *(("NibabelIO", ending) for ending in (".nii.gz", ".nii", ".mgz")),
    ("Tiff3DIO", ".tif"),
    *(("NaturalImage2DIO", ending) for ending in (".png", ".bmp", ".tif")),
]


def sample(reader, ending):
    """Voxels that do not compress, and a grid that the format can hold."""
    shape = (1, 30, 31) if reader == "NaturalImage2DIO" else (5, 14, 13)
    voxels = np.random.default_rng(0).integers(1, 255, shape, np.uint8)
    if reader in ("NaturalImage2DIO", "Tiff3DIO"):
        return voxels, Grid(shape, reverse_axes(np.eye(4)), False, Path("sample"), native=[3, 2, 1])
    affine = np.diag([-1, -1.5, 2, 1]) if ending == ".gipl" else AFFINE
    return voxels, Grid(shape, reverse_axes(affine), True, Path("sample"))


@contextmanager
def disk_full_after(size):
    """No file can grow beyond `size` bytes."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(("folder", "name"), [("plain", "a b.c"), (LATIN_1, "a"), ("plain", LATIN_1)], ids=str.isascii)
@pytest.mark.parametrize(("reader", "ending"), FORMATS)
def test_what_is_written_is_read_back_by_us_and_by_nnunet(reader, ending, folder, name, tmp_path):
    image_format, (voxels, grid) = Reader(reader).format, sample(reader, ending)
    path = tmp_path / folder / f"{name}{ending}"
    path.parent.mkdir()
    image_format.write(path, voxels, grid)
    assert set(path.parent.iterdir()) == {path, *image_format.sidecars(path)}
    assert image_format.companions(path) == image_format.sidecars(path)
    np.testing.assert_array_equal(image_format.read(path, grid), voxels)
    scan = Reader(reader).read([path])
    np.testing.assert_array_equal(scan.channels, [voxels])
    np.testing.assert_allclose(scan.grid.affine, grid.affine, atol=1e-5)


@pytest.mark.parametrize(("reader", "ending"), FORMATS)
def test_a_file_that_is_cut_short_is_neither_written_nor_read(reader, ending, tmp_path):
    image_format, (voxels, grid) = Reader(reader).format, sample(reader, ending)
    path = tmp_path / f"a{ending}"
    image_format.write(path, voxels, grid)
    largest = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    whole = largest.read_bytes()
    end = min(len(whole), 256 + voxels.size) if ending == ".gipl" else len(whole)  # its padding means nothing
    for size in (end - 1, end - 5, end - 40, end * 3 // 4, end // 2, 100, 0):
        largest.write_bytes(whole[:size])
        with pytest.raises(DamagedFileError, match=r"a\."):
            image_format.read(path, grid)
        with pytest.raises(DamagedFileError, match=r"a\."):
            Reader(reader).read([path])
        with pytest.raises(OSError), disk_full_after(size):
            image_format.write(tmp_path / f"b{ending}", voxels, grid)


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz"])
def test_a_flipped_bit_in_compressed_voxels_is_refused(ending, tmp_path):
    voxels, grid = sample("SimpleITKIO", ending)
    Itk().write(path := tmp_path / f"a{ending}", voxels, grid)
    largest = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[-200] ^= 1
    largest.write_bytes(content)
    with pytest.raises(DamagedFileError):
        Itk().read(path, grid)


def test_a_stack_that_lost_whole_pages_is_refused(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        for plane in np.ones((5, 6, 7), np.uint8):
            writer.write(plane, metadata=None)
    assert TiffStack().grid(path).shape == (5, 6, 7)
    with tifffile.TiffFile(path) as file:
        end = file.pages[3].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(DamagedFileError, match="truncated"):
        TiffStack().grid(path)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("a.mhd", "ElementDataFile = LIST\nz1.raw\nz2.raw\n"),
        ("a.mhd", "ElementDataFile = z%d.raw 1 2 1\n"),
        ("a.nhdr", "data file: LIST\nz1.raw\nz2.raw\n"),
        ("a.nhdr", "datafile: z%d.raw 1 2 1\n"),
    ],
)
def test_a_header_with_a_data_file_for_each_slice(name, field, tmp_path):
    start = {
        "a.mhd": "ObjectType = Image\nNDims = 3\nDimSize = 4 3 2\nElementType = MET_UCHAR\n",
        "a.nhdr": "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4 3 2\nencoding: raw\n",
    }
    (path := tmp_path / name).write_text(start[name] + field)
    voxels, slices = np.arange(24, dtype=np.uint8).reshape(2, 3, 4), [tmp_path / "z1.raw", tmp_path / "z2.raw"]
    for plane, file in zip(voxels, slices, strict=True):
        plane.tofile(file)
    assert Itk().companions(path) == slices
    np.testing.assert_array_equal(Itk().read(path, Itk().grid(path)), voxels)
    slices[1].unlink()
    with pytest.raises(UserError, match=r"z2\.raw"):
        Itk().grid(path)


def test_the_machine_is_not_mistaken_for_a_damaged_scan(tmp_path, monkeypatch):
    path = fakes.save(tmp_path / "a.nii.gz", fakes.noise())
    Reader("SimpleITKIO").read([path])
    with pytest.raises(UserError, match=r"temporary folder .* TMPDIR") as full, disk_full_after(1000):
        Reader("SimpleITKIO").read([path])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(UserError, match=r"temporary folder .*gone .* TMPDIR") as missing:
        Reader("SimpleITKIO").read([path])
    Itk().read(path, Itk().grid(path))  # masks and maps need no temporary folder
    with pytest.raises(UserError, match="Get the permission") as closed, wrap_read_errors(path, "Export it again."):
        raise OSError(errno.EACCES, "Permission denied")
    for error in (full, missing, closed):
        assert error.type is UserError and "it again" not in str(error.value)


@pytest.mark.parametrize("dtype", [">i2", "<u2", ">f4", "<f8", "<i8"])
@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_voxels_are_those_that_nibabel_reads(image_class, dtype, tmp_path):
    header = image_class.header_class(endianness=dtype[0])
    header.set_data_dtype(dtype)
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"before the voxels"))
    nibabel.save(image_class(fakes.noise((4, 5, 6, 1)), AFFINE, header), path := tmp_path / "a.nii.gz")
    expected = nibabel.load(path).get_fdata()[..., 0].T.astype(np.float32)  # integers have a slope and an intercept
    for reader in (Reader("SimpleITKIO"), Reader("NibabelIO")):
        voxels = reader.format.read(path, reader.format.grid(path))
        assert voxels.dtype.isnative
        np.testing.assert_array_equal(voxels.astype(np.float32), expected)
        np.testing.assert_array_equal(reader.read([path]).channels[0], expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("reader", "ending"), [pair for pair in FORMATS if pair[1] not in (".png", ".bmp")])
def test_nan_and_infinity_are_refused_by_every_reader(reader, ending, value, tmp_path):
    fakes.describe(tmp_path, fakes.plans_json(reader), fakes.dataset_json(ending=ending))
    dataset, (voxels, grid) = Dataset.read(tmp_path), sample(reader, ending)
    dataset.reader.format.write(path := tmp_path / f"a{ending}", np.where(voxels > 200, value, 1).astype("f4"), grid)
    for read in (dataset.read_mask, dataset.read_binary_mask, lambda path, _: dataset.reader.read([path])):
        with pytest.raises(UserError, match="holds NaN or infinite"):
            read(path, grid)


def test_itk_finds_our_nifti_where_it_finds_the_input_and_we_align_what_itk_writes(tmp_path):
    """For every mix of codes, with an sform that is shifted, scaled or mirrored, in 2D and 3D, and in any unit."""
    shifted = nibabel.affines.from_matvec(np.eye(3), [6, -9, 12]) @ AFFINE
    mirrored = AFFINE @ nibabel.affines.from_matvec(np.diag([-1, 1, 1]), [3, 0, 0])  # it covers the same voxels
    sforms = [AFFINE, shifted, shifted @ np.diag([1.1, 1.2, 1.3, 1]), mirrored]
    kinds = [((4, 5, 6), "mm"), ((4, 5, 6), "micron"), ((4, 5), "mm")]
    given, ours, by_itk = (tmp_path / f"{name}.nii" for name in ("given", "ours", "by_itk"))
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    for sform, qform_code, sform_code, (shape, unit) in itertools.product(sforms, (0, 1), (0, 1, 2), kinds):
        image = nibabel.Nifti1Image(fakes.noise(shape), None)
        image.header.set_sform(sform, sform_code)
        image.header.set_qform(AFFINE, qform_code)
        image.header.set_xyzt_units(unit)
        nibabel.save(image, given)
        grid = Itk().grid(given)
        Itk().write(ours, Itk().read(given, grid), grid)
        np.testing.assert_array_equal(nibabel.load(ours).affine, nibabel.load(given).affine)
        expected, written = sitk.ReadImage(given), sitk.ReadImage(ours)
        for field in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
            assert getattr(written, field)() == getattr(expected, field)()
        if len(shape) == 3:
            np.testing.assert_allclose(grid.spacing[::-1], expected.GetSpacing(), rtol=1e-5)
            sitk.WriteImage(expected, by_itk)  # as stock nnU-Net, ITK-SNAP and our first release save a mask
            assert alignment(Itk().grid(by_itk), grid).keeps_order
            assert alignment(grid, Itk().grid(by_itk)).keeps_order
        assert Reader("SimpleITKIO").read([given]).frame.keeps_order
    sitk.ProcessObject.SetGlobalWarningDisplay(True)


def test_a_readers_axis_order_follows_from_the_header(tmp_path):
    fakes.describe(tmp_path)
    (tmp_path / "plans.json").unlink()
    dataset, voxels = Dataset.read(tmp_path), fakes.noise((3, 4, 5))
    for number, rotation in enumerate(Rotation.random(30, random_state=0).as_matrix()):
        affine = nibabel.affines.from_matvec(rotation * [(-1) ** number, 2, 3])
        grid = dataset.reader.format.grid(path := fakes.save(tmp_path / "a.nii.gz", voxels, affine))
        layouts = dataset.probability_layouts(grid)
        assert layouts[0].keeps_order and len(set(layouts)) == len(layouts)
        for reader in Reader.all_for_ending(".nii.gz"):
            (seen,), _ = reader._class().read_images([str(path)])
            np.testing.assert_array_equal(reader.frame(grid).view(voxels), seen)
            assert reader.read([path]).frame == reader.frame(grid) and reader.frame(grid) in layouts


@pytest.mark.parametrize(("shape", "reader"), [((3, 8, 9), "Tiff3DIO"), ((8, 9), "NaturalImage2DIO")])
def test_the_reader_of_tiff_files_without_plans(shape, reader, tmp_path):
    with pytest.raises(UserError, match=r"has no dataset\.json"):
        Dataset.read(tmp_path)
    fakes.describe(tmp_path, dataset=fakes.dataset_json(ending=".tif"))
    (tmp_path / "plans.json").unlink()
    (tmp_path / "a.tif").write_bytes(b"damaged")
    tifffile.imwrite(tmp_path / "b.tif", np.zeros(shape, np.uint8))
    dataset = Dataset.read(tmp_path)
    assert dataset.reader.name == reader
    assert len(dataset.probability_layouts(dataset.reader.format.grid(tmp_path / "b.tif"))) == 1


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_read_as_numpy_reads_it_and_its_crc_is_checked(save, tmp_path):
    heads = np.random.default_rng(0).random((2, 40, 90, 90), np.float32)  # several blocks
    save(path := tmp_path / "a.npz", first=np.ones(9), probabilities=heads)
    assert npz.read_shape(path) == heads.shape
    np.testing.assert_array_equal(list(npz.read_heads(path, heads.shape)), heads)
    with zipfile.ZipFile(path) as archive:
        crc = archive.getinfo("probabilities.npy").CRC.to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(crc, bytes(4)))
    with pytest.raises(DamagedFileError, match="CRC"):
        list(npz.read_heads(path, heads.shape))
