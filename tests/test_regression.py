"""The feature regression on planted data, and against a literal GridSearchCV."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import RFE
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from nnunet_unc.errors import UserError
from nnunet_unc.interpret import significance
from nnunet_unc.interpret.regression import Sample, regress
from nnunet_unc.interpret.search import SearchGrid, search

SMALL = SearchGrid((0.25, 0.5, 1.0), (1e-3, 0.03, 1), (0.25, 1))
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def planted(seed, patients=20, each=10, effect=1.0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(patients * each, 8)), columns=[*"abcdefg", "iou_adj"])
    x["g"] = np.exp(x["f"])
    y = 0.5 + effect * (0.2 * x["a"] - 0.1 * x["iou_adj"]) + 0.1 * rng.normal(size=len(x))
    return Sample(x, y.to_numpy(), np.repeat([f"p{seed}-{n}" for n in range(patients)], each))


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
    found = search(sample.features.to_numpy(), sample.target, sample.patients, seed, SMALL)
    assert found.point == tuple(literal.best_params_[key] for key in (*grid, "net__fit_intercept"))
    assert found.tuning_r2 == pytest.approx(literal.best_score_, abs=1e-6)
    new = planted(9).features
    np.testing.assert_allclose(found.model.predict(new.to_numpy())[0], literal.predict(new), atol=1e-6)


def test_a_planted_effect_is_recovered():
    train = planted(0, patients=30)
    train.features.loc[:4, "b"] = np.nan
    found = regress(train, planted(1, patients=100), "lesions", seeds=3, grid=SMALL)
    r2 = found.scores.set_index(["split", "feature_set"])["r2"]
    for split in ("cv", "test"):  # of a variance of 0.04 + 0.01 + 0.01
        assert r2[split].to_dict() == pytest.approx({"only_iou": 1 / 6, "no_iou": 4 / 6, "all": 5 / 6}, abs=0.1)
    assert (found.scores["low"] < found.scores["r2"]).all() and (found.scores["r2"] < found.scores["high"]).all()
    table = found.coefficients.query("feature_set == 'all'").set_index("feature")
    assert table["mean"].head(2).to_dict() == pytest.approx({"a": 0.2, "iou_adj": -0.1}, abs=0.025)
    assert (table.loc["a", "selected"], table.loc["b", "undefined"], table.loc["f", "near_copies"]) == (1, 5, "g")
    assert set(found.significance.query("p_holm < 0.01")["feature"]) == {"a", "iou_adj"}


def test_a_shuffled_target_is_not_explained():
    sample = planted(0, patients=30)
    shuffled = Sample(sample.features, np.random.default_rng(0).permutation(sample.target), sample.patients)
    assert regress(shuffled, None, "lesions", seeds=2, grid=SMALL).scores["r2"].between(-0.06, 0.02).all()


def test_what_only_names_the_patient_explains_nothing():
    rng, patient = np.random.default_rng(0), np.repeat(np.arange(12), 15)
    features = pd.DataFrame(np.eye(12)[patient]).add_prefix("is")
    sample = Sample(features, rng.normal(size=12)[patient] + 0.01 * rng.normal(size=180), patient.astype(str))
    scores = regress(sample, None, "lesions", seeds=2, grid=SMALL).scores
    assert (scores[["r2", "forest_r2"]] < 0.05).all(axis=None)


def test_p_values_hold_when_patients_differ_and_features_were_selected(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels' Holm calls it, which would be most of this test
    rejected, patient = [], np.repeat(np.arange(20), 6)
    for seed in range(80):
        rng = np.random.default_rng(seed)
        x, y = np.split(rng.normal(size=(20, 6))[patient] + 0.5 * rng.normal(size=(120, 6)), [5], axis=1)
        table = significance.sample_split_inference(
            pd.DataFrame(x), y[:, 0], patient.astype(str), SearchGrid((1.0,), (0.01,), (1,))
        )
        rejected.append((table["p_holm"] < 0.05).any())
        assert len(table) and (table["patients"] == 10).all()
    assert np.mean(rejected) <= 0.1


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (planted(0, patients=4), "40 lesions of 4 patient"),
        (planted(0, patients=10, each=2), "20 lesions of 10 patient"),
        (Sample(planted(0).features, np.zeros(200), planted(0).patients), "the target is 0 for all"),
    ],
)
def test_no_meaningless_r2(sample, message):
    with pytest.raises(UserError, match=message):
        regress(sample, None, "lesions")
