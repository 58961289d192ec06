"""decisions.csv: its stored formats, several readers, and what cases.csv says of a review."""

from pathlib import Path

import fakes
import numpy as np
import pytest

import nnunet_unc

RESULT = Path(__file__).parents[1] / "stored" / "format2/result"
SAMPLES = Path(__file__).parents[1] / "stored_decisions"
"""Files that the pages of 0.2.0, 0.3.0 and 0.4.0 saved for `RESULT`. Never remake them."""
HEADER = "case,label,kind,number,decision,check,note,i,j,k,format\n"


def kept_lesions(folder):
    """For each case, the numbers of `RESULT`'s lesions that are in the masks of `folder`, which hold nothing else."""
    kept = {}
    for case in ("s0", "s1", "s2"):
        numbers, mask = fakes.load(RESULT / f"lesions/lesion/{case}.nii.gz"), fakes.load(folder / f"{case}.nii.gz")
        kept[case] = np.unique(numbers[mask > 0]).tolist()
        np.testing.assert_array_equal(mask, np.isin(numbers, kept[case]))
    return kept


def reviews(folder):
    columns = ["reviewed", "review_mark", "review_missed", "review_conflicts", "review_notes"]
    return fakes.table(folder / "cases.csv")[columns].astype(object).fillna("").to_numpy().tolist()


def test_format_1_applies_as_it_did(tmp_path):
    nnunet_unc.apply(RESULT, tmp_path, decisions=SAMPLES / "format1.csv")
    assert kept_lesions(tmp_path) == {"s0": [], "s1": [1], "s2": [1, 2, 3, 4]}
    assert reviews(tmp_path) == [[True, "", 0, "", ""], [True, "", 0, "", ""], [False, "", 0, "", ""]]


@pytest.mark.parametrize("sample", ["format2.csv", "format3.csv"])
def test_marks_and_notes_reach_the_table_and_outlast_another_apply(sample, tmp_path):
    nnunet_unc.apply(RESULT, tmp_path / "new", decisions=SAMPLES / sample)
    assert kept_lesions(tmp_path / "new") == {"s0": [2], "s1": [1], "s2": [1, 2, 3, 4]}
    notes = 'lesion 1 of lesion: =vessel, "I think"; missed lesion at voxel 6 5 1: faint'
    expected = [[True, "checked", 1, "", notes], [True, "", 0, "", ""], [True, "unusable", 0, "", "motion"]]
    assert reviews(tmp_path / "new") == expected
    nnunet_unc.apply(tmp_path / "new", tmp_path / "newer")
    assert reviews(tmp_path / "newer") == expected


def test_two_readers_both_count_and_their_conflicts_are_named(tmp_path, cli, caplog):
    hers, his = tmp_path / "hers.csv", tmp_path / "his.csv"
    hers.write_text(HEADER + "s0,lesion,lesion,2,reject\ns2,lesion,lesion,1,reject\ns2,lesion,lesion,4,reject\n")
    his.write_text(HEADER + "s1,lesion,lesion,2,reject\ns2,lesion,lesion,1,accept\ns2,lesion,lesion,4,reject\n")
    hers.write_text(hers.read_text() + "s1,,case,,unusable,,'=blurred,,,,2\n")
    his.write_text(his.read_text() + "s1,,case,,checked,,,,,,2\n")
    for name, flags in {"a": [hers, "--decisions", his], "b": [his, hers]}.items():
        cli("apply", "-i", RESULT, "-o", tmp_path / name, "--decisions", *flags)
        assert kept_lesions(tmp_path / name) == {"s0": [1], "s1": [1], "s2": [1, 2, 3]}
        assert reviews(tmp_path / name)[1:] == [
            [True, "unusable", 0, "the whole case", "'=blurred"],
            [True, "", 0, "lesion 1 of lesion", ""],
        ]
    assert f"s2, lesion 1 of lesion: reject in {hers}, line 3; accept in {his}, line 3" in caplog.text
    assert "disagree 2 time(s)" in caplog.text


def test_a_rerun_notices_a_new_note(tmp_path):
    path = tmp_path / "decisions.csv"
    path.write_text(HEADER + "s1,,case,,checked,,,,,,2\n")
    nnunet_unc.apply(RESULT, tmp_path / "new", decisions=path)
    assert nnunet_unc.apply(RESULT, tmp_path / "new", decisions=path) == []
    path.write_text(HEADER + "s1,,case,,checked,,fine,,,,2\n")
    with pytest.raises(nnunet_unc.UserError, match="--overwrite"):
        nnunet_unc.apply(RESULT, tmp_path / "new", decisions=path)


@pytest.mark.parametrize(
    ("line", "message", "status"),
    [
        ("s0,lesion,lesion,1,reject,,,,,,4", "line 2 has format 4", 2),
        ("s0,,case,,reject,,,,,,2", "neither checked nor unusable", 2),
        ("s0,lesion,missed,,,,,1,,1,2", "needs its voxel", 2),
        ("s0,lesion,lesion,1.000,reject", "is no lesion or candidate", 2),
        ("s0,lesion,missed,,,,,1,1,999,2", "lies outside s0", 1),
        ("s0,,case,,checked,v0123456789,,,,,2", "is about another mask of s0", 1),
    ],
)
def test_bad_rows(line, message, status, tmp_path, cli):
    (tmp_path / "d.csv").write_text(HEADER + line)
    assert message in cli(
        "apply", "-i", RESULT, "-o", tmp_path / "new", "--decisions", tmp_path / "d.csv", status=status
    )
    assert not (tmp_path / "new/s0.nii.gz").exists()
