import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from histomark.stats.axes import axis_count, shared_axes


def test_axes_describe_the_cohort_and_give_no_member_away():
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(400, 3)))[0].T
    rows = 15 * rng.normal(size=(260, 2)) @ mixing[:2] + rng.normal(size=(260, 400))
    rows[1] += 900 * mixing[2]
    # Each member has three copies, as a patient may have three slides.
    members = np.repeat(rows[:60] - rows[:60].mean(0), 3, axis=0)
    patients = np.arange(180) // 3
    axes, _ = shared_axes(members, patients, axis_count(patients))
    spanned = np.linalg.norm(mixing @ axes.T, axis=1)
    assert spanned[:2].min() > 0.9
    assert spanned[2] < 0.2
    beyond = np.linalg.norm(rows - rows @ axes.T @ axes, axis=1)
    assert roc_auc_score(np.arange(260) >= 60, beyond) < 0.85


@pytest.mark.parametrize("width", [20, 300])
def test_the_axes_are_those_of_the_singular_value_decomposition(width):
    rows = np.random.default_rng(0).normal(size=(120, width)) / np.arange(1, width + 1)
    rows -= rows.mean(0)
    axes, variances = shared_axes(rows, np.arange(120), 6)
    _, lengths, expected = np.linalg.svd(rows)
    np.testing.assert_allclose(np.abs(axes @ expected[:6].T), np.eye(6), atol=1e-9)
    np.testing.assert_allclose(variances, lengths[:6] ** 2 / 120)
