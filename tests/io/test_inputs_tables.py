"""A missing value is missing in every column of the cases table, and BIDS tables are read as they are."""

import numpy as np
import pytest

from nnunet_unc.errors import UserError
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.covariates import covariates


@pytest.mark.parametrize(
    "word", ["", "NA", "n/a", "N.A.", "#N/A", "NaN", "NULL", "None", "<NA>", "-", "?", ".", "Unknown"]
)
def test_missing_has_one_meaning(word, tmp_path):
    rows = ["a,p,Basel,61", "b,q,Bern,50", "c,r,Basel,40", "d,s,Bern,\uff13\uff10", f"e,t,{word},{word}", "f,u,,"]
    (path := tmp_path / "cases.csv").write_text("\n".join(["case,patient,site,age", *rows]), encoding="utf-8")
    cohort = Cohort.read(path, list("abcdef"))
    assert cohort.subgroups() == {"site": {"a": "Basel", "b": "Bern", "c": "Basel", "d": "Bern"}}
    features = covariates(cohort.columns, path).reindex(list("abcdef"))
    np.testing.assert_array_equal(features["patient_site=Bern"], [0, 1, 0, 1, np.nan, np.nan])
    np.testing.assert_array_equal(features["patient_age"], [61, 50, 40, 30, np.nan, np.nan])
    path.write_text(f"case,patient\na,p\nb,{word}")
    with pytest.raises(UserError, match="line 3: b has no patient"):
        Cohort.read(path, ["a", "b"])


def test_bids_participants(tmp_path):
    path = tmp_path / "participants.tsv"
    path.write_text("participant_id\tage\tsex\nsub-01\t89+\tF\nsub-010\tn/a\tM\nsub-02\t45\tM\nsub-03\t1\tF\n")
    patients = {"sub-01_ses-1": "sub-01", "sub-01_ses-2_FLAIR": "sub-01", "sub-010": "sub-010", "02": "sub-02"}
    cohort = Cohort.read(path, list(patients))
    assert cohort.named and cohort.patients == patients
    assert list(cohort.subgroups()["sex"].values()) == ["F", "F", "M", "M"]
    ages = covariates(cohort.columns, path)["patient_age"]
    np.testing.assert_array_equal(ages[list(patients)], [89, 89, np.nan, 45])
    with pytest.raises(UserError, match=r"no row for 1 case.*sub-04_ses-1"):
        Cohort.read(path, ["sub-01", "sub-04_ses-1"])
    path.write_text("participant_id\nsub-01\nsub-010\nsub-02\n")
    assert Cohort.read(path, list(patients)).patients == patients


def test_bids_sessions(tmp_path):
    (path := tmp_path / "sessions.tsv").write_text(
        "participant_id\tsession_id\tage\nsub-a\tses-1\t50\nsub-a\tses-2\t52\n"
    )
    cohort = Cohort.read(path, ["sub-a_ses-2_T1w", "sub-a_ses-1"])
    assert cohort.columns["age"] == {"sub-a_ses-2_T1w": "52", "sub-a_ses-1": "50"}
    assert set(cohort.patients.values()) == {"sub-a"}
    with pytest.raises(UserError, match="says otherwise"):
        Cohort.read(path, ["sub-a"])


def test_participant_id_beside_a_case_column_is_the_patient(tmp_path):
    (path := tmp_path / "cases.csv").write_text("case,participant_id\na.seg.nrrd,P1\nb_0000.mhd,p1\n")
    assert Cohort.read(path, ["a", "b"]).patients == {"a": "P1", "b": "P1"}
