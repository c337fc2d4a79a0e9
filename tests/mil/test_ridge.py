import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxPHFitter
from scipy.spatial.distance import cdist
from sklearn import linear_model

from histomark.mil.aggregators.kernel import Kernel, KernelOptions
from histomark.mil.objectives import Classification, Objective, Survival
from histomark.mil.ridge import Ridge
from histomark.mil.stacking import fit_stack


def solve(x, targets, objective, weights, penalty):
    ridge = Ridge(torch.tensor(x), torch.tensor(targets).reshape(len(x), -1), objective)
    # Beside another fit, which must not disturb it.
    other = np.resize([0.0, 1.0, 2.0], len(weights))
    slopes, intercepts = ridge.solve(torch.tensor(np.stack([other, weights])), penalty)
    return slopes[1], intercepts[1]


@pytest.mark.parametrize(("rows", "width", "classes"), [(80, 5, 2), (30, 60, 2), (90, 6, 3)])
@pytest.mark.parametrize("penalty", [0.1, 10])
def test_classification_equals_scikit_learns(rows, width, classes, penalty):
    rng = np.random.default_rng(0)
    y = np.arange(rows) % classes
    x = rng.normal(size=(rows, width)) + 0.5 * y[:, None] + 3
    weights = rng.choice([0, 0.5, 1], rows)
    slope, intercept = solve(x, y, Classification(classes), weights, penalty)

    # Two opposite logits carry half the penalty of scikit-learn's single one.
    strength = (2 if classes == 2 else 1) / penalty
    reference = linear_model.LogisticRegression(C=strength, tol=1e-10, max_iter=10_000)
    found = (torch.tensor(x) @ slope + intercept).softmax(1)
    np.testing.assert_allclose(found, reference.fit(x, y, weights).predict_proba(x), atol=2e-3)


def test_regression_equals_scikit_learns():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(50, 4)), rng.uniform(0.2, 1, 50)
    y = x[:, 0] + rng.normal(size=50) + 2
    slope, intercept = solve(x, y, Objective(), weights, 3.0)
    reference = linear_model.Ridge(3.0).fit(x, y, weights)
    np.testing.assert_allclose(
        [*slope[:, 0], *intercept], [*reference.coef_, reference.intercept_], 1e-3
    )


def test_survival_equals_lifelines():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 3))
    outcome = np.column_stack([rng.exponential(np.exp(-x[:, 0])), rng.random(120) < 0.7])
    slope, _ = solve(x, outcome, Survival(), np.ones(120), 1e-6)
    table = pd.DataFrame(np.hstack([x, outcome]), columns=[*"abc", "time", "event"])
    np.testing.assert_allclose(
        slope[:, 0], CoxPHFitter().fit(table, "time", "event").params_, atol=1e-3
    )


def test_tied_times_share_their_risk_set():
    risk, time, event = (
        np.array([0.3, -1, 2, 0.5]),
        np.array([2.0, 1, 2, 3]),
        np.array([1, 1, 0, 1]),
    )
    expected = sum(
        np.log(np.exp(risk[time >= t]).sum()) - r
        for r, t in zip(risk[event > 0], time[event > 0], strict=True)
    )
    targets = torch.tensor(np.column_stack([time, event]))
    found = Survival().loss(torch.tensor(risk)[:, None], targets, torch.ones(4).double())
    assert float(found) == pytest.approx(expected)


def test_kernel_features_multiply_to_the_gaussian_kernel():
    summaries = torch.from_numpy(np.random.default_rng(0).normal(size=(400, 24))).float()
    kernel = Kernel(24, 2, KernelOptions())
    kernel.adapt(summaries)
    features, points = kernel.expand(summaries), kernel._damped(summaries).numpy()
    expected = np.exp(-cdist(points, points, "sqeuclidean") / (2 * (points**2).sum(1).mean()))
    errors = ((features @ features.T).numpy() - expected)[np.triu_indices(400, 1)]
    assert errors.std() < 0.03 * expected[np.triu_indices(400, 1)].std()


def test_stacking_undoes_overconfidence_and_drops_noise():
    rng = np.random.default_rng(0)
    logit = rng.normal(-1, 1.5, 4000)
    truth = torch.tensor(rng.random(4000) < 1 / (1 + np.exp(-logit)))[:, None].float()
    positive = torch.tensor(np.stack([3 * logit + 1, rng.normal(0, 2, 4000)])).sigmoid()
    parts, objective = torch.stack([1 - positive, positive], dim=2), Classification(2)
    stack = fit_stack(objective, parts, truth, [0.5, 0.5])
    assert (stack(objective, parts)[:, 1] - torch.tensor(logit).sigmoid()).abs().mean() < 0.03
