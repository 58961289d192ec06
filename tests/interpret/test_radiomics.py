"""Our radiomics against PyRadiomics itself."""

import logging
import tracemalloc

import cc3d
import fakes
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

import nnunet_unc
from nnunet_unc.interpret.radiomics.library import library_table
from nnunet_unc.interpret.radiomics.table import radiomics_table
from nnunet_unc.lesions.components import Components

extractors = pytest.importorskip("radiomics.featureextractor")
logging.getLogger("radiomics").setLevel(logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:radiomics")


def library(extractor, image, lesions, spacing):
    def itk(array):
        converted = sitk.GetImageFromArray(array)
        converted.SetSpacing([float(step) for step in spacing[::-1]])
        return converted

    rows = {}
    for number, box in enumerate(fakes.ndimage.find_objects(lesions), 1):
        if (lesions[box] == number).sum() > 1:
            crop = box if list(extractor.enabledImagetypes) == ["Original"] else ()
            found = extractor.execute(itk(image[crop]), itk((lesions[crop] == number).astype(np.uint8)))
            rows[number] = {name: float(value) for name, value in found.items() if "diagnostics" not in name}
    return pd.DataFrame(rows).T


def assert_equal_to_library(image, lesions, spacing, bin_width):
    extractor = extractors.RadiomicsFeatureExtractor(binWidth=bin_width, minimumROIDimensions=1, additionalInfo=False)
    if image.ndim == 2:
        extractor.enableFeatureClassByName("shape", False)
        extractor.enableFeatureClassByName("shape2D")
    expected = library(extractor, image.astype(float), lesions, spacing)
    found = nnunet_unc.lesion_radiomics(image, lesions, spacing=spacing, bin_width=bin_width)
    assert found.shape == (lesions.max(), 107 if image.ndim == 3 else 102)
    assert len(expected) and list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found.loc[expected.index, name], expected[name], 1e-6, 1e-6, err_msg=name)


@given(
    st.integers(0, 10**6),
    st.sampled_from([(7, 9, 8), (14, 13)]),
    st.sampled_from([(1, 1, 1), (7, 0.9, 0.9), (0.5, 2, 1.25)]),
    st.sampled_from([0.1, 0.5, 25]),
    st.sampled_from([0.01, 0.8]),
)
def test_random_lesions(seed, shape, spacing, bin_width, smooth):
    lesions = cc3d.connected_components(fakes.noise(shape, seed, smooth) > 0.9, connectivity=18 if shape[2:] else 8)
    assert_equal_to_library(fakes.noise(shape, seed + 1), lesions, spacing[-len(shape) :], bin_width)


@pytest.mark.parametrize("case", ["Dataset501_MSFlair/imagesTs/ms04", "Dataset502_MSMNI/imagesTr/lj07"])
def test_real_lesions(case, real_data):
    image = sitk.ReadImage(real_data / "raw" / f"{case}_0000.nii.gz")
    mask = fakes.load(real_data / "raw" / f"{case.replace('images', 'labels')}.nii.gz")
    lesions = cc3d.connected_components(mask, connectivity=18)
    assert_equal_to_library(sitk.GetArrayFromImage(image), lesions * (lesions <= 80), image.GetSpacing()[::-1], 25)


@pytest.mark.parametrize("shape", [(7, 9, 8), (14, 13)])
def test_large_lesions_go_one_direction_at_a_time_and_small_ones_in_batches(shape, monkeypatch):
    for module in ("table", "voxels"):
        monkeypatch.setattr(f"nnunet_unc.interpret.radiomics.{module}.BATCH_VOXELS", 6)
    lesions = cc3d.connected_components(fakes.noise(shape, 3, 0.6) > 0.8, connectivity=6 if shape[2:] else 4)
    sizes = np.bincount(lesions.ravel())[1:]
    assert (sizes > 6).any() and (sizes[:-1] + sizes[1:] <= 6).any()
    assert_equal_to_library(fakes.noise(shape, 4), lesions, (2, 1, 0.7)[-len(shape) :], 0.5)


def test_a_large_lesion_needs_little_memory():
    image = fakes.noise((50, 50, 50))
    tracemalloc.start()
    nnunet_unc.lesion_radiomics(image, np.ones(image.shape, np.uint8), bin_width=0.1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300 * image.size


def test_one_slice_of_a_3d_scan_has_the_features_of_that_slice_within_a_larger_scan():
    image, lesions = fakes.noise((3, 12, 12)), np.zeros((3, 12, 12), int)
    lesions[1] = cc3d.connected_components(fakes.noise((12, 12), 1) > 0.3)
    spacing = np.array([2.5, 0.7, 0.7])
    alone = radiomics_table(Components.of_numbers(lesions[1:2]), {"": image[1:2]}, spacing, 0.5, planar=False)
    within = nnunet_unc.lesion_radiomics(image, lesions, spacing=spacing, bin_width=0.5)
    np.testing.assert_allclose(alone, within)


def test_tiny_and_constant_lesions_keep_their_rows():
    lesions = np.zeros((5, 8, 8), int)
    lesions[0, 0, 0], lesions[0, 2, :5], lesions[2, :3, :3], lesions[3:, 5:, 5:] = 1, 2, 3, 4
    image = np.where(lesions == 4, 0.5, fakes.noise(lesions.shape))
    assert_equal_to_library(image, lesions, (1, 1, 1), 0.1)
    found = nnunet_unc.lesion_radiomics(image, lesions)
    assert found.isna().sum(axis=1).tolist() == [24 + 16 + 2, 0, 0, 0]
    assert found.loc[1, "original_shape_MeshVolume"] == pytest.approx(1 / 6)  # an octahedron
    constant = found.loc[4].rename(lambda name: name.rpartition("_")[2])
    assert constant[["Correlation", "MCC", "Coarseness", "Kurtosis"]].tolist() == [1, 1, 1e6, 0]
    assert nnunet_unc.lesion_radiomics(image, 0 * lesions).shape == (0, 107)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bin_width": 1e-6}, "grey levels"),
        ({"bin_width": 0}, "positive"),
        ({"spacing": (1, 1)}, "spacing"),
        ({"lesions": np.full((3, 4, 5), 0.5)}, "whole numbers"),
        ({"image": np.full((3, 4, 5), np.nan)}, "NaN"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(nnunet_unc.UserError, match=message):
        nnunet_unc.lesion_radiomics(**{"image": fakes.noise((3, 4, 5)), "lesions": np.ones((3, 4, 5)), **change})


@pytest.mark.parametrize("filters", ["Wavelet: {}, LoG: {sigma: [1.5]}", "Square: {}"])
def test_a_parameter_file_on_crops_equals_the_whole_image(filters, tmp_path):
    (path := tmp_path / "params.yaml").write_text(
        f"imageType: {{Original: {{}}, {filters}}}\n"
        "featureClass: {shape: [Sphericity], firstorder: [Mean, Variance]}\n"
        "setting: {normalize: true, normalizeScale: 100, binWidth: 5}\n"
    )
    image, lesions = fakes.noise((21, 71, 60)).astype(float), np.zeros((21, 71, 60), np.int32)
    lesions[0:3, 1:4, 1:5], lesions[9:12, 35:38, 28:33], lesions[20, 70, 59] = 1, 2, 3
    found = library_table(Components.of_numbers(lesions), {"T1_": image}, np.array([2, 1, 1.0]), path, planar=False)
    expected = library(extractors.RadiomicsFeatureExtractor(str(path)), image, lesions, (2, 1, 1))
    assert found.loc[3].isna().all() and "original_shape_Sphericity" in found and "T1_original_firstorder_Mean" in found
    np.testing.assert_allclose(found.loc[[1, 2]], expected, rtol=1e-3, atol=1e-6)
