from itertools import chain

import numpy as np
import pytest

from kdhpc.data.packing import (
    CostModel,
    Tree,
    level_packs,
    make_pack,
    plan_step,
    share_by_cost,
    share_trees,
    split_into_packs,
    step_cost,
)

MERGES = ("across_trees", "within_trees", "never")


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
    [
        *({}, {"align": 4}, {"multiple": 16}, {"merge": "never"}, {"merge": "within_trees", "align": 4}),
        *({"grouping": lambda path, _: path}, {"grouping": lambda _, size: size > 6}),
    ],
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


def test_trees_that_are_kept_apart_share_a_pass_and_no_node():
    for seed in range(100):
        trees = random_trees(seed)
        pack = make_pack(trees, merge="within_trees")
        assert len(pack.passes) == 1
        assert pack.real_nodes == len(set(np.concatenate(pack.nodes_of))) == sum(map(len, trees))


def test_an_empty_pack_has_nodes_but_no_targets():
    pack = make_pack([])
    assert len(pack) == 2 and not pack.real.any() and len(pack.predictors) == len(pack.labels) == 0


@pytest.mark.parametrize("merge", MERGES)
def test_packs_hold_each_tree_once_within_the_budget(merge):
    for seed in range(100):
        trees, budget = random_trees(seed, most=20), 5 + seed
        packs = split_into_packs(trees, budget, merge)
        assert sorted(chain.from_iterable(packs)) == list(range(len(trees)))
        for members in packs:
            pack = make_pack([trees[index] for index in members], merge=merge)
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
    return [CostModel(weight).of_nodes(pack.depth[pack.real]) for pack in packs]


def test_a_step_is_shared_out_whole():
    for seed in range(100):
        trees, count = random_trees(seed), 1 + seed % 5
        shares = share_trees(trees, count, CostModel(0.01))
        assert len(shares) == count and sorted(chain.from_iterable(shares)) == list(range(len(trees)))
    assert share_trees([], 2, CostModel(0.01)) == [[], []]


def test_a_step_is_balanced_after_prefixes_are_shared():
    # The eight rows with a common prefix look costly, and together cost as much as the two others.
    trees = [chain_of([0] * 120, [5 + number] * 10) for number in range(8)] + [chain_of([n] * 100) for n in (1, 2)]
    assert loads(trees, share_trees(trees, 2, CostModel(0.0)), 0.0) == [200, 200]

    lengths = np.random.default_rng(0).lognormal(5, 0.6, 128).astype(int)
    trees = [chain_of([0] * 200, [5 + number] * length) for number, length in enumerate(lengths)]
    found = loads(trees, share_trees(trees, 8, CostModel(1e-3)), 1e-3)
    assert max(found) < 1.03 * np.mean(found)


@pytest.mark.parametrize("merge", MERGES)
def test_a_planned_step_holds_each_tree_once_within_the_budget(merge):
    for seed in range(300):
        trees, ranks, budget = random_trees(seed, most=30), 1 + seed % 5, 5 + seed % 40
        plan = plan_step(trees, ranks, budget, CostModel(0.01 + seed % 2 * 1000, 0.5), merge)
        packs = list(chain.from_iterable(plan))
        assert len(plan) == ranks and sorted(chain.from_iterable(packs)) == list(range(len(trees)))
        for pack in packs:
            assert len(pack) == 1 or 0 < make_pack([trees[i] for i in pack], merge=merge).real_nodes <= budget
    assert plan_step([], 2, 10, CostModel(0.01)) == [[], []]


def test_a_micro_batch_lasts_as_long_as_on_its_slowest_rank():
    assert step_cost([[1, 5], [3, 3, 2], []]) == 5 + 3 + 2


def test_ranks_hardly_wait_for_each_other_in_the_micro_batches_of_long_conversations():
    lengths, cost = np.random.default_rng(0).integers(4000, 32000, 96), CostModel(2.6e-4)
    trees = [chain_of([0] * 500, [5 + number] * length) for number, length in enumerate(lengths)]
    costs = [loads(trees, packs, cost.pair) for packs in plan_step(trees, 8, 44000, cost)]
    assert step_cost(costs) < 1.05 * sum(map(sum, costs)) / 8


def test_a_planned_step_keeps_groups_with_long_prefixes_of_their_own_together():
    trees = [chain_of([number % 4] * 30000, [5 + number] * 1000) for number in range(32)]
    plan = plan_step(trees, 2, 40000, CostModel(2.6e-4))
    assert sorted(pack for packs in plan for pack in map(sorted, packs)) == [list(range(n, 32, 4)) for n in range(4)]


def test_levelled_packs_hold_each_tree_once_within_the_budget():
    for seed in range(300):
        trees, budget = random_trees(seed, most=30), 5 + seed % 40
        packs = level_packs(trees, 1 + seed % 5, budget, CostModel(0.01 + seed % 2 * 1000, 0.5))
        assert sorted(chain.from_iterable(packs)) == list(range(len(trees)))
        assert all(len(pack) == 1 or 0 < make_pack([trees[i] for i in pack]).real_nodes <= budget for pack in packs)


def test_levelled_packs_cost_the_same_where_equal_numbers_of_tokens_would_not():
    lengths, cost = np.random.default_rng(0).integers(4000, 32000, 40), CostModel(2.6e-4)
    trees = [chain_of([0] * 500, [5 + number] * length) for number, length in enumerate(lengths)]
    costs = loads(trees, level_packs(trees, 10, 100_000, cost), cost.pair)
    assert len(costs) == 10 and costs == sorted(costs, reverse=True) and costs[0] < 1.04 * np.mean(costs)
