import numpy as np
import pytest

from kdhpc.reporting.comparison import Comparison, MetricSample, t_quantile


def sample(values, counts=None, groups=None):
    counts = np.ones(len(values)) if counts is None else counts
    groups = range(len(values)) if groups is None else groups
    return MetricSample([str(group) for group in groups], (values * counts).tolist(), counts.tolist())


@pytest.mark.parametrize(
    ("tail", "freedom", "tabled"), [(0.05, 1, 12.706), (0.05, 4, 2.776), (0.01, 10, 3.169), (0.05, 50_000, 1.960)]
)
def test_t_quantiles_match_the_tables(tail, freedom, tabled):
    assert t_quantile(tail, freedom) == pytest.approx(tabled, abs=2e-3)


def test_the_error_is_that_of_a_plain_bootstrap_over_groups():
    chance = np.random.default_rng(1)
    groups, counts = chance.integers(40, size=150), chance.integers(1, 50, 150).astype(float)
    first, second = chance.normal(2, 1, (2, 150))
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    draws = []
    for _ in range(3000):
        rows = np.concatenate([members[index] for index in chance.integers(len(members), size=len(members))])
        draws.append(np.average(first[rows] - second[rows], weights=counts[rows]))

    found = Comparison({"a": [sample(first, counts, groups)], "b": [sample(second, counts, groups)]})
    assert found.groups == len(members)
    assert found.difference("a", "b").value == pytest.approx(np.average(first - second, weights=counts))
    assert found.difference("a", "b").sample_error == pytest.approx(np.std(draws), rel=0.08)


def test_pairing_finds_a_small_gain_among_examples_that_differ_much():
    chance = np.random.default_rng(2)
    hardness = chance.normal(5, 2, 60)
    arms = {"a": [sample(hardness)], "b": [sample(hardness - 0.02 + chance.normal(0, 0.01, 60))]}
    assert Comparison(arms).difference("b", "a").is_clear


def test_copies_within_a_group_add_no_confidence():
    first, second = np.random.default_rng(3).normal(0, 1, (2, 12))
    once = Comparison({"a": [sample(first)], "b": [sample(second)]})
    groups = np.repeat(np.arange(12), 20)
    often = Comparison({"a": [sample(first[groups], groups=groups)], "b": [sample(second[groups], groups=groups)]})
    assert often.difference("a", "b").margin == pytest.approx(once.difference("a", "b").margin)


def test_a_gain_within_the_spread_of_the_seeds_is_noise():
    hardness = np.random.default_rng(4).normal(5, 1, 50)
    control = [sample(hardness + luck) for luck in (-0.2, 0, 0.2)]
    assert Comparison({"a": control[1:2], "b": [sample(hardness - 0.1)]}).difference("b", "a").is_clear
    found = Comparison({"a": control, "b": [sample(hardness - 0.1)]})
    assert found.spread("a") == pytest.approx(0.2)
    assert found.difference("b", "a").seed_error == pytest.approx(0.2 * (1 / 3 + 1) ** 0.5)
    assert not found.difference("b", "a").is_clear
    assert Comparison({"a": control, "b": [sample(hardness - 2)]}).difference("b", "a").is_clear


def test_arms_with_one_seed_borrow_the_spread_of_the_others():
    hardness = np.random.default_rng(5).normal(5, 1, 50)
    arms = {"a": [sample(hardness)], "b": [sample(hardness - 0.1)]}
    arms["c"] = [sample(hardness + luck) for luck in (-0.2, 0, 0.2)]
    assert Comparison(arms).difference("b", "a").seed_error == pytest.approx(0.2 * 2**0.5)


def test_a_few_examples_that_flip_are_noise_however_many_are_held_out():
    def lead(flipped):
        return Comparison({"a": [sample(np.arange(500) < flipped)], "b": [sample(np.zeros(500))]}).difference("a", "b")

    assert [lead(flipped).is_clear for flipped in (0, 5, 6)] == [False, False, True]  # as in an exact sign test


def test_the_seeds_margin_is_students_or_welchs_whichever_is_wider():
    def margin(first, second):
        arms = {"a": first, "b": second}
        found = Comparison({arm: [sample(np.full(8, luck)) for luck in lucks] for arm, lucks in arms.items()})
        return found.difference("a", "b").margin

    assert margin([-1, 0, 1], [0.5, 0.5, 0.5]) == pytest.approx(4.303 * (1 / 3) ** 0.5, rel=1e-3)
    assert margin([-1, 0, 1], [0.5, 0.5]) == pytest.approx(4.303 * (1 / 3) ** 0.5, rel=1e-3)
    assert margin([-1, 0, 1, -1, 1], [0.5, 0.5]) == pytest.approx(2.571 * (0.8 * 0.7) ** 0.5, rel=1e-3)


def test_groups_without_the_metric_do_not_count():
    counts = np.array([3.0, 0, 0, 2, 0, 0, 1, 0])
    found = Comparison({"a": [sample(np.arange(8.0), counts)], "b": [sample(np.zeros(8), counts)]})
    assert (found.groups, found.difference("a", "b").margin) == (3, None)
