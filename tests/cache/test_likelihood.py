import numpy as np
import pytest
import torch

from kdhpc.cache import likelihood
from kdhpc.cache.likelihood import likelihoods, open_head, turning_points
from kdhpc.data.corpus import write_manifest
from kdhpc.data.packing import CONTEXT, PROSE, TOOL_CALL, Tree
from tests import tiny
from tests.cache.building import VOCABULARY, build, make_setup, plain_pass, plain_targets, random_trees


def plain_logprobs(teacher, tree):
    logprobs = plain_targets(teacher, tree)[0].log_softmax(1)
    return logprobs[torch.arange(len(logprobs)), tree.tokens[tree.targets].tolist()].numpy()


@pytest.mark.parametrize("contents", [{"top_k": 60, "min_p": 0}, {"min_p": 0.004, "temperatures": (3,)}])
def test_a_token_beyond_the_top_k_gets_an_upper_bound(contents, tiny_models, tmp_path):
    trees = random_trees(6)
    cache = build(make_setup(tmp_path, tiny_models[0], trees, **contents))
    found = [likelihoods(cache, row) for row in range(len(trees))]
    ours, bounded = (np.concatenate([one[field] for one in found]) for field in (1, 2))
    plain = np.concatenate([plain_logprobs(tiny_models[0], tree) for tree in trees])
    assert 0.1 < bounded.mean() < 0.9 and open_head(cache) is None
    assert ours[~bounded] == pytest.approx(plain[~bounded], abs=5e-3)
    assert (ours[bounded] > plain[bounded] - 5e-3).all() and (ours[bounded] < np.log(1 / 60)).all()


@pytest.mark.parametrize(
    ("family", "dtype", "positions", "error"),
    [("llama", "float32", "all", 1e-3), ("gemma2", "float32", "supervised", 1e-3), ("llama", "bfloat16", "all", 0.3)],
)
def test_the_last_hidden_state_makes_it_exact(family, dtype, positions, error, tmp_path):
    softcap = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None, "head_dim": 8}
    teacher = tiny.save_model(tmp_path / "teacher", family, **softcap if family == "gemma2" else {})
    trees, contents = random_trees(4), {"top_k": 4, "last_hidden": True, "positions": positions}
    cache = build(make_setup(tmp_path, teacher, trees, settings={"dtype": dtype}, **contents))
    for row, tree in enumerate(trees):
        found = likelihoods(cache, row, open_head(cache))
        assert not found.bounded.any()
        assert found.logprobs == pytest.approx(plain_logprobs(teacher, tree), abs=error)


def test_turning_points_are_the_openings_of_calls_and_the_stop_tokens(tiny_models, tmp_path, monkeypatch):
    kinds = np.array([CONTEXT] * 4 + [PROSE] * 2 + [TOOL_CALL] * 5 + [CONTEXT] * 2 + [PROSE] * 2, np.uint8)
    paths = np.random.default_rng(0).integers(3, VOCABULARY, (7, len(kinds)))
    paths[:, [1, 10, 14]] = 2
    trees = [Tree.from_paths([(path, kinds)]) for path in paths]
    document = Tree.from_paths([(paths[0], np.full(len(kinds), PROSE, np.uint8))])
    setup = make_setup(tmp_path, tiny_models[0], [*trees, document], top_k=VOCABULARY, min_p=0)
    write_manifest(setup.corpus, vocabulary_size=VOCABULARY, stop_tokens=[2])
    cache = build(setup)
    p = np.array([plain_pass(tiny_models[0], path)[0].softmax(1)[range(14), path[1:]].numpy() for path in paths])
    assert turning_points(cache) == {
        "calls": {"count": 7, "median": pytest.approx(np.median(p[:, 5:8].prod(1)), rel=0.02)},
        "ends": {"count": 14, "median": pytest.approx(np.median(p[:, [9, 13]]), rel=0.02)},
    }
    monkeypatch.setattr(likelihood, "SAMPLED_CONVERSATIONS", 3)
    assert turning_points(cache)["calls"]["count"] in (2, 3)
