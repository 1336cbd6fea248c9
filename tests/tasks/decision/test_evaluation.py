import numpy as np
import pytest
import torch

from kdhpc.tasks.decision.evaluation import calibration, ranked_probability_score


@pytest.mark.parametrize(
    ("probabilities", "target", "expected"),
    [
        ([0.2, 0.5, 0.3], [0, 1, 0], (0.2**2 + 0.3**2) / 2),
        ([0.2, 0.5, 0.3], [0.2, 0.5, 0.3], 0),
        ([1, 0, 0, 0], [0, 0, 0, 1], 1),
        ([0, 0, 1, 0], [0, 0, 0, 1], 1 / 3),  # a near miss costs less
        ([0.1, 0.2, 0.3, 0.4], [0.5, 0.5, 0, 0], (0.4**2 + 0.7**2 + 0.4**2) / 3),
        ([0.3, 0.7], [1, 0], 0.7**2),
    ],
)
@pytest.mark.parametrize("unused", [0, 3])
def test_rps_of_worked_examples(probabilities, target, expected, unused):
    rows = (torch.tensor([values + [0.0] * unused]) for values in (probabilities, target))
    assert ranked_probability_score(*rows, len(target)).item() == pytest.approx(expected, abs=1e-6)


def test_calibration_error_of_a_worked_example():
    parts, curve = calibration(np.array([0.62, 0.68, 0.91, 1.0, 0.94]), np.array([1.0, 1, 1, 0, 0.5]))
    assert parts.mean() == pytest.approx(2 / 5 * (1 - 0.65) + 3 / 5 * (0.95 - 0.5))
    np.testing.assert_allclose(curve, [(0.65, 1, 2), (0.95, 0.5, 3)])
