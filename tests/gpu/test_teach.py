import torch

from kdhpc.cache.finalize import finalize
from kdhpc.cache.reader import Cache
from kdhpc.cache.writer import teach
from tests.cache.building import assert_sparse, make_setup, plain_targets, random_trees
from tests.ranks import run_ranks


def teach_one(mesh, setup):
    teach(setup, mesh)


def test_copies_beside_the_next_pack_arrive_whole(tiny_models, tmp_path):
    teacher, trees = tiny_models[0], random_trees(24)
    contents = dict(top_k=1, temperatures=(2,), last_hidden=True, layers=(1,), positions="all")
    setup = make_setup(tmp_path, teacher, trees, 400, {"pack_tokens": 128}, **contents)
    run_ranks(teach_one, 1, setup)
    finalize(setup)
    cache = Cache(setup.folder)
    for row, tree in enumerate(trees):
        logits, states = plain_targets(teacher, tree)
        assert_sparse(cache.sparse(row, 2), logits, 2, top_k=1, slack=0.02)
        torch.testing.assert_close(cache.last_hidden(row), states["last"], rtol=0.02, atol=0.02)
        torch.testing.assert_close(cache.layer(row, 1).float(), states[1], rtol=0.02, atol=0.05)
