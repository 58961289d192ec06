import json
import shutil

import fakes
import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_unc

SHAPE = (20, 32, 32)
HEAD = np.linalg.norm((np.indices(SHAPE).T - np.array(SHAPE) / 2) / (0.45 * np.array(SHAPE)), axis=-1).T < 1
FIELD = np.exp(np.linspace(-0.25, 0.25, 32))
QUICK = ["--levels", 2, "--iterations", 20]


@pytest.fixture
def raw(tmp_path):
    folder = tmp_path / "Dataset001_Raw"
    image = (HEAD * FIELD * (500 + 5 * fakes.noise(SHAPE))).astype(np.int16)
    for split in ("Tr", "Ts"):
        for channel in (0, 1):
            fakes.save(folder / f"images{split}" / f"a_000{channel}.nii.gz", image, fakes.oblique((4, 4, 5)))
    fakes.save(folder / "labelsTr" / "a.nii.gz", HEAD.astype(np.uint8))
    (folder / "dataset.json").write_text(
        json.dumps({**fakes.dataset_json(), "channel_names": {"0": "FLAIR", "1": "CT"}})
    )
    return folder


def test_a_known_field_is_removed(raw, tmp_path, cli):
    cli("correct-bias", "-i", raw, "-o", new := tmp_path / "Dataset002_N4")
    before, after = (fakes.load(folder / "imagesTr/a_0000.nii.gz") for folder in (raw, new))
    assert after[HEAD].std() < 0.2 * before[HEAD].std()
    assert after[HEAD].mean() == pytest.approx(500, rel=0.02)
    assert not after[~HEAD].any()
    for name in ("labelsTr/a.nii.gz", "imagesTr/a_0001.nii.gz"):
        assert (new / name).read_bytes() == (raw / name).read_bytes()
    assert "corrected already" in cli("correct-bias", "-i", new, "-o", tmp_path / "again", status=2)
    assert "other settings" in cli("correct-bias", "-i", raw, "-o", new, *QUICK, status=2)


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIOWithReorient"])
def test_predict_corrects_exactly_once(reader, raw, tmp_path, cli):
    for path in raw.glob("imagesTs/*"):
        fakes.reorient(path, [(1, -1), (0, 1), (2, 1)])
    fakes.edit_json(raw / "dataset.json", lambda dataset: dataset.update(overwrite_image_reader_writer=reader))
    cli("correct-bias", "-i", raw, "-o", new := tmp_path / "Dataset002_N4", *QUICK)
    plans = fakes.plans_json(reader, spacing=(5, 4, 4), channels=2)
    model = fakes.make_model(tmp_path / "model", plans, json.loads((new / "dataset.json").read_text()))
    shutil.copytree(new / "imagesTs", tmp_path / "copied")

    def probability(folder, **options):
        ensemble = nnunet_unc.Ensemble(model, precision="fp32", mirror=False, **options)
        return ensemble.predict_files(sorted(folder.glob("a_*"))).probability()

    once = probability(new / "imagesTs", bias_corrected=True)
    np.testing.assert_array_equal(probability(tmp_path / "copied"), once)
    np.testing.assert_allclose(probability(raw / "imagesTs"), once, atol=1e-4)
    assert np.abs(probability(raw / "imagesTs", bias_corrected=True) - once).max() > 0.01
    cli("correct-bias", "-i", raw / "imagesTs", "-o", tmp_path / "otherwise", "--levels", 1, "--iterations", 2)
    with pytest.raises(nnunet_unc.UserError, match="Use the uncorrected image"):
        probability(tmp_path / "otherwise")


def test_nested_files_are_copied_and_a_corrected_label_is_kept(raw, tmp_path, cli):
    fakes.save(raw / "ratersTs/first/a.nii.gz", HEAD.astype(np.uint8))
    command = ["correct-bias", "-i", raw, "-o", tmp_path / "out", *QUICK]
    cli(*command)
    assert (fakes.load(tmp_path / "out/ratersTs/first/a.nii.gz") == HEAD).all()
    fakes.save(tmp_path / "out/labelsTr/a.nii.gz", np.ones(SHAPE, np.uint8))
    assert "is kept" in cli(*command) and fakes.load(tmp_path / "out/labelsTr/a.nii.gz").all()


def test_a_folder_with_a_bad_image(raw, tmp_path, cli):
    folder = raw / "imagesTr"
    for ending in ("nrrd", "mha"):
        sitk.WriteImage(sitk.ReadImage(folder / "a_0000.nii.gz"), folder / f"b.{ending}")
    fakes.save(folder / "blank.nii.gz", np.zeros(SHAPE, np.int16))
    assert "blank.nii.gz has no positive" in cli(
        "correct-bias", "-i", folder, "-o", tmp_path / "once", *QUICK, status=1
    )
    cli("correct-bias", "-i", tmp_path / "once", "-o", tmp_path / "twice", *QUICK)
    assert len(fakes.contents(tmp_path / "once")) == 5
    assert fakes.contents(tmp_path / "twice", ["inputs"]) == fakes.contents(tmp_path / "once", ["inputs"])
