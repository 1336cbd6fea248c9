import numpy as np
import pytest

from kdhpc.reporting import verdict as statistics
from kdhpc.reporting.verdict import MetricSample, decide
from kdhpc.spec.job import Metric, ReportSettings

METRICS = {"kl": Metric(False, ""), "ce": Metric(False, ""), "agreement": Metric(True, ""), "success": Metric(True, "")}


def measured(groups=30, seed=0, **means):
    """Each metric has exactly its mean, and a little noise."""
    noise = np.random.default_rng(seed).normal(0, 0.01, groups)
    names = [str(group) for group in range(groups)]
    return {
        name: MetricSample(names, (mean + noise - noise.mean()).tolist(), [1] * groups) for name, mean in means.items()
    }


def verdict(samples, families=None, **settings):
    families = families or {arm: arm for arm in samples if arm != "untrained"}
    return decide(samples, families, ["untrained"], ReportSettings(**settings), METRICS)


THREE = {
    "untrained": measured(kl=2, ce=3, agreement=0.1),
    "sft": measured(seed=1, kl=1, ce=1.5, agreement=0.7),
    "kd": measured(seed=2, kl=0.5, ce=2, agreement=0.6),
    "mix": measured(seed=3, kl=0.501, ce=1.8, agreement=0.5),
}


def test_it_names_the_best_arm_and_its_lead_over_the_first():
    found = verdict(THREE)
    assert (found.metric, found.best, found.control, found.beyond_noise) == ("kl", "kd", "sft", True)
    assert [place.arm for place in found.ranking] == ["kd", "mix", "sft"]
    assert found.ranking[0].low < found.ranking[0].difference == pytest.approx(-0.5)
    assert "0.5000 (50.0%) lower" in found.reasons[0]
    said = " ".join(found.reasons)
    assert "runner-up, mix, is within noise" in said
    assert "On cross-entropy sft is ahead" in said


def test_a_control_that_wins_is_set_against_the_runner_up():
    found = verdict(THREE, metric="agreement")
    assert (found.best, found.against, found.higher_is_better) == ("sft", "kd", True)


def test_the_control_can_be_chosen():
    found = verdict(THREE, control="mix")
    assert (found.against, found.beyond_noise) == ("mix", False)
    assert "within noise" in found.headline


def test_seeds_are_one_arm():
    samples = {"a-seed0": measured(kl=1), "a-seed1": measured(kl=0.4), "b": measured(kl=0.5)}
    found = verdict(samples, {"a-seed0": "a", "a-seed1": "a", "b": "b"}, control="a-seed1")
    assert (found.best, found.control, found.beyond_noise) == ("b", "a", False)
    assert (found.ranking[1].seeds, found.ranking[1].value) == (2, pytest.approx(0.7))


def test_it_says_when_training_made_things_worse():
    found = verdict(THREE | {"untrained": measured(kl=0.1)})
    assert any("No arm beats the row 'untrained'" in reason for reason in found.reasons)


def test_arms_without_a_score_are_named_and_never_win():
    samples = {"kd": THREE["kd"], "diverged": measured(kl=np.nan)}
    found = verdict(samples, {arm: arm for arm in ("sft", "kd", "diverged")})
    assert (found.best, found.against, found.beyond_noise) == ("kd", None, None)
    assert found.reasons[-1].endswith("sft, diverged.")
    assert verdict({"untrained": THREE["untrained"]}, {"sft": "sft"}).best is None


def test_too_few_groups_and_equal_arms_give_no_winner():
    assert verdict({"a": measured(3, kl=1), "b": measured(3, kl=0.1)}).beyond_noise is None
    tie = verdict({"a": THREE["kd"], "b": THREE["kd"]})
    assert (tie.headline, tie.beyond_noise) == ("a and b tie on kl.", False)


def test_a_metric_that_was_not_measured_is_not_silently_replaced():
    found = verdict({"a": measured(ce=1), "b": measured(ce=2)}, metric="success")
    assert found.metric == "ce"
    assert any("report.metric is success, which was not measured" in reason for reason in found.reasons)


@pytest.mark.parametrize(("arms", "groups"), [(2, 8), (6, 30)])
def test_equal_arms_seldom_give_a_winner(arms, groups, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 200)
    chance, names, winners = np.random.default_rng(0), [str(group) for group in range(groups)], 0
    for _ in range(200):
        counts = chance.integers(20, 200, groups)
        sums = chance.normal(1, 0.1, (arms, groups)) * counts
        samples = {f"arm{arm}": {"kl": MetricSample(names, sums[arm].tolist(), counts.tolist())} for arm in range(arms)}
        winners += verdict(samples).beyond_noise
    assert winners <= 16  # 5% are 10
