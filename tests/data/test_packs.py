from itertools import chain

import numpy as np
import pytest

from kdhpc.data.packs import cost_of, make_pack, share_by_cost, share_trees, split_into_packs
from kdhpc.data.tree import Tree


def random_trees(seed, most=8):
    """Over three tokens, so that duplicates, prefixes of each other and shared branches are all common."""
    chance = np.random.default_rng(seed)

    def path():
        length = chance.integers(1, 14)
        tokens = chance.choice(3, length, p=[0.8, 0.1, 0.1]).astype(np.int32)
        return tokens, chance.integers(3, size=length, dtype=np.uint8)

    return [Tree.from_paths([path() for _ in range(chance.integers(1, 4))]) for _ in range(chance.integers(1, most))]


def contexts(tokens, depth):
    """For each node, the tokens from its root to itself."""
    path, result = (), []
    for token, level in zip(tokens.tolist(), depth.tolist(), strict=True):
        assert level <= len(path)
        path = (*path[:level], token)
        result.append(path)
    return result


def chain_of(*pieces):
    tokens = np.concatenate(pieces).astype(np.int32)
    return Tree.from_paths([(tokens, np.ones(len(tokens), np.uint8))])


@pytest.mark.parametrize(
    "layout",
    [{}, {"align": 4}, {"multiple": 16}, {"grouping": lambda path, _: path}, {"grouping": lambda _, size: size > 6}],
)
def test_every_node_and_target_keeps_its_context(layout):
    for seed in range(100):
        trees = random_trees(seed)
        pack = make_pack(trees, **layout)
        packed = contexts(pack.tokens, pack.depth)
        expected = []
        for tree, nodes in zip(trees, pack.nodes_of, strict=True):
            own = contexts(tree.tokens, tree.depth)
            assert [packed[node] for node in nodes] == own and pack.real[nodes].all()
            expected += [(own[target], tree.kinds[target]) for target in tree.targets]
        targets = zip(pack.predictors, pack.labels, pack.kinds, strict=True)
        assert [((*packed[node], label), kind) for node, label, kind in targets] == expected
        assert pack.target_counts == [len(tree.targets) for tree in trees]

        assert [start for start, _ in pack.passes] == [0, *(stop for _, stop in pack.passes[:-1])]
        for start, stop in pack.passes:
            assert pack.depth[start] == 0 and (stop - start) % layout.get("multiple", 1) == 0
        assert not (np.flatnonzero(np.diff(pack.depth, prepend=-2) != 1) % pack.align).any()


def test_a_context_is_computed_once():
    for seed in range(100):
        trees = random_trees(seed)
        distinct = set(chain.from_iterable(contexts(tree.tokens, tree.depth) for tree in trees))
        assert make_pack(trees).real.sum() == len(distinct)


def test_an_empty_pack_has_nodes_but_no_targets():
    pack = make_pack([])
    assert len(pack) == 2 and not pack.real.any() and len(pack.predictors) == len(pack.labels) == 0


@pytest.mark.parametrize("merged", [True, False])
def test_packs_hold_each_tree_once_within_the_budget(merged):
    for seed in range(100):
        trees, budget = random_trees(seed, most=20), 5 + seed
        packs = split_into_packs(trees, budget, merged)
        assert sorted(chain.from_iterable(packs)) == list(range(len(trees)))
        for members in packs:
            pack = make_pack([trees[index] for index in members], grouping=None if merged else lambda path, _: path)
            assert len(members) == 1 or pack.real.sum() <= budget
    assert split_into_packs([], 10) == []


def test_packs_keep_prefixes_together_and_are_even():
    trees = [chain_of([number % 2] * 100, [5 + number] * 10) for number in range(10)]
    assert sorted(map(sorted, split_into_packs(trees, 200))) == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]
    assert [len(members) for members in split_into_packs([chain_of([n] * 10) for n in range(10)], 90)] == [5, 5]


def test_shares_by_cost_are_balanced():
    for seed in range(20):
        costs = np.random.default_rng(seed).lognormal(size=400)
        shares = share_by_cost(costs, 8)
        assert sorted(chain.from_iterable(shares)) == list(range(400))
        assert max(costs[share].sum() for share in shares) < 1.01 * costs.sum() / 8
    assert share_by_cost([3], 2) == [[0], []]


def loads(trees, shares, weight):
    packs = [make_pack([trees[index] for index in share]) for share in shares]
    return [cost_of(pack.depth[pack.real], weight) for pack in packs]


def test_a_step_is_shared_out_whole():
    for seed in range(100):
        trees, count = random_trees(seed), 1 + seed % 5
        shares = share_trees(trees, count, 0.01)
        assert len(shares) == count and sorted(chain.from_iterable(shares)) == list(range(len(trees)))
    assert share_trees([], 2, 0.01) == [[], []]


def test_a_step_is_balanced_after_prefixes_are_shared():
    # The eight rows with a common prefix look dear, and together cost as much as the two others.
    trees = [chain_of([0] * 120, [5 + number] * 10) for number in range(8)] + [chain_of([n] * 100) for n in (1, 2)]
    assert loads(trees, share_trees(trees, 2, 0.0), 0.0) == [200, 200]

    lengths = np.random.default_rng(0).lognormal(5, 0.6, 128).astype(int)
    trees = [chain_of([0] * 200, [5 + number] * length) for number, length in enumerate(lengths)]
    found = loads(trees, share_trees(trees, 8, 1e-3), 1e-3)
    assert max(found) < 1.03 * np.mean(found)
