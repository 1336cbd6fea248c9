"""How good a distribution over options is. Tensors are [decisions, options], and unused places have probability 0."""

import numpy as np
from torch import Tensor

BINS = 10


def cross_entropy(log_probabilities: Tensor, target: Tensor) -> Tensor:
    return -(target * log_probabilities).sum(-1)


def ranked_probability_score(probabilities: Tensor, target: Tensor, levels: Tensor | int) -> Tensor:
    """The mean over all levels but the last of the squared gap between the cumulative distributions."""
    return (probabilities - target).cumsum(-1).square().sum(-1) / (levels - 1)  # from the last level on, the gap is 0


def calibration(confidence: np.ndarray, outcome: np.ndarray) -> tuple[np.ndarray, list[tuple[float, float, int]]]:
    """Each decision's part of the expected calibration error, which is their mean; and the reliability curve.

    The curve has the mean confidence, the mean outcome and the number of decisions of each bin that holds any.
    """
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    sizes, stated, found = (np.bincount(bins, weights, BINS) for weights in (None, confidence, outcome))
    curve = [(float(stated[b] / sizes[b]), float(found[b] / sizes[b]), int(sizes[b])) for b in np.flatnonzero(sizes)]
    return np.sign(found - stated)[bins] * (outcome - confidence), curve
