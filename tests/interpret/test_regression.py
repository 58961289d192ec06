"""The feature regression on planted data, and against a literal GridSearchCV."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import fakes
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import spearmanr
from sklearn.feature_selection import RFE
from sklearn.linear_model import ElasticNet
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import nnunet_unc
from nnunet_unc.errors import UserError
from nnunet_unc.interpret.answers import answer
from nnunet_unc.interpret.regression.fit import Regression, _Data, _feature_sets, regress
from nnunet_unc.interpret.regression.sample import Sample
from nnunet_unc.interpret.regression.scores import Predictions, widening
from nnunet_unc.interpret.regression.search import ElasticNets, SearchGrid, select_model
from nnunet_unc.interpret.regression.size import size_terms
from nnunet_unc.interpret.regression.trends import (
    Significance,
    sample_split_inference,
    size_adjusted_trends,
    size_correlations,
)

SMALL = SearchGrid((0.25, 0.5, 1.0), (1e-3, 0.03, 1), (0.25, 1))
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def sizes(rows, seed=0):
    voxels = np.random.default_rng([seed, 1]).integers(1, 200, rows)
    return size_terms(voxels, voxels / 1000)


def planted(seed, patients=20, each=10, effect=1.0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(patients * each, 8)), columns=[*"abcdefg", "iou_adj"])
    x["g"] = np.exp(x["f"])
    y = 0.5 + effect * (0.2 * x["a"] - 0.1 * x["iou_adj"]) + 0.1 * rng.normal(size=len(x))
    return Sample(x, y.to_numpy(), np.repeat([f"p{seed}-{n}" for n in range(patients)], each), sizes(len(x), seed))


@pytest.mark.parametrize("seed", [0, 1])
def test_it_selects_what_grid_search_selects(seed):
    sample = planted(seed, effect=0.4)
    steps = [("range", MinMaxScaler(clip=True)), ("scale", StandardScaler())]
    steps += [("rfe", RFE(DecisionTreeRegressor(random_state=seed))), ("net", ElasticNet())]
    grid = {"rfe__n_features_to_select": SMALL.shares, "net__alpha": SMALL.alphas, "net__l1_ratio": SMALL.l1_ratios}
    literal = GridSearchCV(
        Pipeline(steps),
        {**grid, "net__fit_intercept": [True, False]},
        cv=GroupKFold(5, shuffle=True, random_state=seed),
    ).fit(sample.features, sample.target, groups=sample.patients)
    fit = partial(ElasticNets.fit, points=SMALL.points, seed=seed)
    found = select_model(fit, sample, seed)
    assert SMALL.points[found.best] == tuple(literal.best_params_[key] for key in (*grid, "net__fit_intercept"))
    assert found.tuning_r2 == pytest.approx(literal.best_score_, abs=1e-6)
    new = planted(9)
    np.testing.assert_allclose(fit(sample)(new)[found.best], literal.predict(new.features), atol=1e-6)


def test_a_planted_effect_is_recovered():
    train = planted(0, patients=30)
    train.features.loc[:4, "b"] = np.nan
    found = regress(train, planted(1, patients=100), "lesions", seeds=3, grid=SMALL)
    r2 = found.scores.set_index(["split", "feature_set"])["r2"]
    for split in ("cv", "test"):  # of a variance of 0.04 + 0.01 + 0.01
        expected = {"size": 0, "size_and_features": 4 / 6, "only_iou": 1 / 6, "no_iou": 4 / 6, "all": 5 / 6}
        assert r2[split].to_dict() == pytest.approx(expected, abs=0.1)
    assert (found.scores["low"] < found.scores["r2"]).all() and (found.scores["r2"] < found.scores["high"]).all()
    table = found.coefficients.query("feature_set == 'all'").set_index("feature")
    assert table["mean"].head(2).to_dict() == pytest.approx({"a": 0.2, "iou_adj": -0.1}, abs=0.025)
    assert (table.loc["a", "selected"], table.loc["b", "undefined"], table.loc["f", "near_copies"]) == (1, 5, "g")
    assert found.significance.table.set_index("feature").loc["a", "p_holm"] < 0.01
    tests = sample_split_inference(planted(0, patients=60)).table  # each is tested alone, so the weaker takes more
    assert set(tests.query("p_holm < 0.01")["feature"]) == {"a", "iou_adj"}
    assert found.trends.iloc[0][["feature", "coefficient"]].tolist() == ["a", pytest.approx(0.2, abs=0.025)]
    assert "iou_adj" not in set(found.trends["feature"])
    said = answer(found, "LSU", "lesion")
    assert said.verdict == "adds" and "100 test patients" in said.evidence[0] and "LSU is higher" in said.evidence[2]


def test_a_shuffled_target_is_not_explained():
    sample = planted(0, patients=30)
    shuffled = replace(sample, target=np.random.default_rng(0).permutation(sample.target))
    assert regress(shuffled, None, "lesions", seeds=2, grid=SMALL).scores["r2"].between(-0.06, 0.02).all()


def test_what_only_names_the_patient_explains_nothing():
    rng, patient = np.random.default_rng(0), np.repeat(np.arange(12), 15)
    features = pd.DataFrame(np.eye(12)[patient]).add_prefix("is")
    sample = Sample(
        features, rng.normal(size=12)[patient] + 0.01 * rng.normal(size=180), patient.astype(str), sizes(180)
    )
    scores = regress(sample, None, "lesions", seeds=2, grid=SMALL).scores
    assert (scores[["r2", "forest_r2"]].max() < 0.05).all()


def test_p_values_hold_when_patients_differ_and_features_were_selected(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels' Holm calls it, which would be most of this test
    rejected, patient = [], np.repeat(np.arange(20), 6)
    for seed in range(80):
        rng = np.random.default_rng(seed)
        x, y = np.split(rng.normal(size=(20, 6))[patient] + 0.5 * rng.normal(size=(120, 6)), [5], axis=1)
        table = sample_split_inference(Sample(pd.DataFrame(x, columns=[*"abcde"]), y[:, 0], patient, sizes(120))).table
        rejected.append((table["p_holm"] < 0.05).any())
        assert len(table) and (table["patients"] == 10).all()
    assert np.mean(rejected) <= 0.1


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (planted(0, patients=4), "40 lesions of 4 patient"),
        (planted(0, patients=10, each=2), "20 lesions of 10 patient"),
        (replace(planted(0), target=np.zeros(200)), "the target is 0 for all"),
    ],
)
def test_no_meaningless_r2(sample, message):
    with pytest.raises(UserError, match=message):
        regress(sample, None, "lesions")


def test_the_texture_of_noise_adds_nothing_to_size():
    rng, shape, tables = np.random.default_rng(0), (12, 36, 36), []

    def smooth_noise(width):
        field = fakes.ndimage.gaussian_filter(rng.normal(size=shape), width, mode="wrap")
        return field / field.std()

    for patient in range(12):
        logits = 4 * smooth_noise(1.3) - 8.5
        result = nnunet_unc.lesion_uncertainty([expit(logits + 0.7 * smooth_noise(1)) for _ in range(10)])
        texture = nnunet_unc.lesion_radiomics(rng.normal(size=shape), result.lesion_map, bin_width=0.1)
        tables.append(texture.filter(regex="gl|ngtdm").join(result.lesions[["lsu", "voxels"]]).assign(patient=patient))
    table = pd.concat(tables, ignore_index=True)
    target, voxels, patients = (table.pop(column).to_numpy() for column in ("lsu", "voxels", "patient"))
    sample = Sample(table, target, patients, size_terms(voxels, voxels / 1000))
    found = regress(sample, None, "lesions", seeds=1, grid=SearchGrid((1,), (0.003,), (1,)))
    scores = found.scores.set_index("feature_set")
    assert scores.loc["no_iou", "r2"] > 0.25 and scores.loc["size", "r2"] > 0.25
    assert scores.loc["size_and_features", "gain"] < 0.02
    said = answer(found, "LSU", "lesion")
    assert said.verdict != "adds" and len(said.evidence) == 2 and "Smaller lesions have a higher" in said.evidence[0]


def test_a_trend_is_the_slope_at_the_same_size():
    """The feature grows with size and the target falls with it, but at any one size they rise together."""
    rng, size = np.random.default_rng(0), sizes(400)
    deviation = rng.normal(size=400)
    features = pd.DataFrame({"a": 2 * size[:, 0] + deviation, "b": size[:, 0] + deviation, "c": np.exp(size[:, 0])})
    features["rare"] = np.where(np.arange(400) < 20, deviation, 0)
    target = 0.1 * deviation - 0.3 * size[:, 0] + 0.05 * rng.normal(size=400)
    assert np.corrcoef(features["a"], target)[0, 1] < -0.5
    (trend,) = size_adjusted_trends(Sample(features, target, np.arange(400) // 10, size)).itertuples()
    slope = np.linalg.lstsq(np.c_[deviation, np.ones(400), size[:, :3]], target)[0][0]
    assert {trend.feature, trend.alike} == {"a", "b"}
    assert trend.coefficient == pytest.approx(slope * deviation.std(), rel=0.02)


def test_scores_equal_a_plain_jackknife():
    sample = planted(0, patients=12)
    rng, y = np.random.default_rng(1), sample.target
    good, poor = (Predictions(sample, y + rng.normal(0, noise, (1, len(y))), "test") for noise in (0.1, 0.2))
    subsets = [sample.patients != patient for patient in set(sample.patients)]
    gains = [r2_score(y[rows], good.values[0, rows]) - r2_score(y[rows], poor.values[0, rows]) for rows in subsets]
    gain = good.gain_over(poor)
    assert gain["gain"] == pytest.approx(r2_score(y, good.values[0]) - r2_score(y, poor.values[0]))
    margin = widening("test", 12) * 2.201 * np.sqrt(11 * np.var(gains))  # Student's t on 11 degrees of freedom
    assert gain["gain_high"] - gain["gain"] == pytest.approx(margin, rel=1e-3)
    assert good.scores()["low"] < good.scores()["r2"] < good.scores()["high"] < 1


def test_the_intervals_cover(monkeypatch):
    """A small part of the study, at its hardest number of patients."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "studies")
    from explain_coverage import coverage

    table = coverage(10, "strong effect", fits=12, means=60)
    for kind in ("R2|gain", "trend", "mean"):
        rows = table.filter(regex=kind, axis=0)
        assert np.average(rows["covered"], weights=rows["printed"]) >= 0.92, table


def test_only_the_fits_with_the_iou_leave_out_rows_without_a_reference():
    train = planted(0)
    train.features.loc[120:, "iou_adj"] = np.nan
    test = planted(1).with_features([*"abcdefg"])
    found = regress(train, test, "lesions", seeds=1, grid=SMALL)
    rows = found.scores.groupby("feature_set")["rows"].agg(list).to_dict()
    assert rows["all"] == rows["only_iou"] == [120] and rows["no_iou"] == rows["size"] == [200, 200]
    assert "The adjusted IoU has no test score" in found.messages[0]
    train.features.loc[20:, "iou_adj"] = np.nan
    sets, (message,) = _feature_sets(_Data(train, None), "lesions", has_reference=True)
    assert "all" not in sets and "with a reference, there are 20 lesions of 2 patient" in message


def test_missing_p_values_get_their_true_reason():
    assert "it takes 15 training patients" in sample_split_inference(planted(0, patients=14)).why_empty
    sample = planted(0, patients=30)
    only_size = replace(sample, features=pd.DataFrame({"a": sample.size[:, 0]}))
    assert sample_split_inference(only_size).why_empty == "apart from size, no feature varies in enough patients"
    one_differs = replace(sample, target=(np.arange(300) == 0).astype(float))
    assert "the target does not vary" in sample_split_inference(one_differs).why_empty
    assert len(sample_split_inference(planted(0, patients=30, effect=0)).table)


@pytest.mark.parametrize(
    ("size", "gain", "patients", "verdict", "said", "not_said"),
    [
        ((0.75, 0.04, 0.97), (0.1, -0.2, 0.4), 12, "cannot_tell", "between 4% and 97%", "75%"),
        (
            (0.4, 0.35, 0.45),
            (0.2, 0.1, 0.3),
            50,
            "adds",
            "add 20 percentage points to that (95% interval 10",
            "nothing",
        ),
        ((0.4, 0.35, 0.45), (0.01, -0.02, 0.04), 50, "adds_nothing", "40% (95% interval 35% to 45%)", "lead"),
        ((0.1, -0.3, 0.4), (0, np.nan, np.nan), 50, "adds_nothing", "from nothing to 40%", "interval takes"),
        ((-0.3, -0.9, 0.1), (0.2, 0.1, 0.3), 20, "cannot_tell", "together explain", "percentage points"),
        ((0.4, np.nan, np.nan), (0.3, np.nan, np.nan), 6, "cannot_tell", "an interval takes 10 patients", "95%"),
    ],
)
def test_the_answer_claims_no_more_than_its_intervals(size, gain, patients, verdict, said, not_said):
    scores = pd.DataFrame([size] * 2, columns=["r2", "low", "high"]).assign(split="cv", rows=500, patients=patients)
    scores = scores.assign(feature_set=["size", "size_and_features"], gain=gain[0], gain_low=gain[1], gain_high=gain[2])
    scores.loc[1, ["r2", "low", "high"]] += gain[0]
    trends = pd.DataFrame({"feature": ["original_shape_Sphericity"], "coefficient": [-0.1]})
    untested = Significance(pd.DataFrame(columns=["feature", "coefficient", "p_holm"]))
    found = answer(Regression(scores, pd.DataFrame(), trends, untested, -0.5, []), "LSU", "lesion")
    text = " ".join([found.headline, *found.evidence])
    assert found.verdict == verdict and said in text and not_said not in text


def test_the_correlation_with_size_is_spearmans_among_the_rows_that_have_the_feature():
    rng = np.random.default_rng(0)
    voxels = rng.integers(1, 500, 60).astype(float)
    values = np.where((voxels > 50) & (voxels < 300), np.nan, voxels + rng.normal(0, 200, 60))
    features = pd.DataFrame({"gappy": values, "constant": 1.0}, index=range(100, 160))
    correlations = size_correlations(Sample(features, voxels, np.arange(60), np.log1p(voxels)[:, None]))
    assert correlations["gappy"] == pytest.approx(spearmanr(values, voxels, nan_policy="omit").statistic)
    assert np.isnan(correlations["constant"])
