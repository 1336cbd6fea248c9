"""Caches of random token trees, and the plain forward pass to compare them with."""

from functools import cache

import numpy as np
import torch
import transformers

from kdhpc.cache.finalize import finalize
from kdhpc.cache.plan import CacheSetup
from kdhpc.cache.reader import Cache
from kdhpc.cache.writer import teach
from kdhpc.data.corpus import EVAL, TRAIN, Entry, write_entries, write_manifest
from kdhpc.data.packing import Tree
from kdhpc.files import key_of
from kdhpc.model.mesh import Mesh
from kdhpc.spec.sections import Contents, TeacherSettings

VOCABULARY = 259  # of the tiny tokenizer; the heads have more rows


def random_trees(count, seed=0):
    """Uneven trees with one of two system prompts; every third branches. A longer list begins with the shorter one."""
    trees = []
    for number in range(count):
        chance = np.random.default_rng([seed, number])
        system = np.random.default_rng(number % 2).integers(0, VOCABULARY, 20)
        first = np.concatenate([system, chance.integers(0, VOCABULARY, chance.integers(8, 70))])
        paths = [first] + [np.concatenate([first[:cut], chance.integers(0, VOCABULARY, 9)]) for cut in (26, 23)]
        kinds = [(np.arange(len(path)) % 11 < 4) & (np.arange(len(path)) > 20) for path in paths]
        for own in kinds:
            own[-2:] = True
        trees.append(Tree.from_paths(list(zip(paths, kinds, strict=True))[: 3 if number % 3 == 0 else 1]))
    return trees


def make_setup(store, teacher, trees, part_tokens=150, settings=None, **contents):
    """As a run names things: the corpus by its trees, the pool by its teacher, the cache by all."""
    corpus = store / f"corpus-{key_of([tree.digest().hex() for tree in trees])}"
    if not corpus.exists():
        corpus.mkdir(parents=True)
        records = [{"id": f"c{row}", "group": str(row), "source": f"data:{row + 1}"} for row in range(len(trees))]
        splits = [EVAL if row % 5 == 4 else TRAIN for row in range(len(trees))]
        write_entries(corpus, map(Entry, trees, splits, records))
        write_manifest(corpus, vocabulary_size=VOCABULARY)
    wanted = Contents(**contents)
    return CacheSetup(
        corpus=corpus,
        pool=store / f"targets-{teacher.name}",
        folder=store / f"cache-{key_of(corpus.name, teacher.name, wanted.keyed())}",
        contents=wanted,
        teacher_folder=teacher,
        teacher=TeacherSettings(**{"model": str(teacher), "dtype": "float32"} | (settings or {})),
        origin={"model": str(teacher), "revision": None, "key": teacher.name},
        part_tokens=part_tokens,
        job_file="job.yaml",
    )


def build(setup):
    teach(setup, Mesh())
    finalize(setup)
    return Cache(setup.folder)


def files_in(folder):
    """What changes when a part is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.safetensors")}


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at, 0 if at >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


@cache
def _stock_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def plain_pass(folder, tokens):
    """Logits, and states by layer id and as `last`, at every token of one sequence."""
    model, states = _stock_model(folder), {}
    modules = {-1: model.get_input_embeddings(), **dict(enumerate(model.model.layers)), "last": model.model.norm}
    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: states.update({name: output[0]}))
        for name, module in modules.items()
    ]
    logits = model(torch.as_tensor(tokens).long()[None]).logits[0]
    for hook in hooks:
        hook.remove()
    return logits, states


def plain_targets(folder, tree):
    """Logits and states for each target of a tree, from each of its paths alone."""
    logits, states = [], {}
    for nodes, mask in tree.paths():
        path_logits, path_states = plain_pass(folder, tree.tokens[nodes])
        logits.append(path_logits[np.flatnonzero(mask) - 1])
        for name, rows in path_states.items():
            states.setdefault(name, []).append(rows[np.flatnonzero(mask) - 1])
    return torch.cat(logits), {name: torch.cat(rows) for name, rows in states.items()}


def assert_sparse(sparse, logits, temperature=1.0, top_k=128, min_p=1e-4, vocabulary=VOCABULARY, slack=1e-4):
    """The right top-k tokens and log-probabilities, and the right remaining mass. `slack` is the logits' own error."""
    ids, logprobs, remaining = sparse
    exact, used = (logits.double() / temperature).log_softmax(1), logprobs.isfinite()
    slack /= temperature
    torch.testing.assert_close(logprobs[used].double(), exact.gather(1, ids.long())[used], rtol=1e-3, atol=1e-3 + slack)
    chosen = torch.zeros(exact.shape, dtype=torch.int64).scatter_add(1, ids.long(), used.long())
    assert chosen.max() == 1 and not chosen[:, vocabulary:].any() and not ids[~used].any()
    rest = exact.masked_fill(chosen > 0, -torch.inf)
    torch.testing.assert_close(remaining.double(), rest.logsumexp(1), rtol=1e-3, atol=1e-3 + slack)
    torch.testing.assert_close(
        logprobs.exp().sum(1) + remaining.exp(), torch.ones(len(ids)), rtol=0, atol=2e-6 / min(temperature, 1)
    )
    assert (logprobs[:, 1:] <= logprobs[:, :-1]).all() and used[:, 0].all() and used[:, -1].any()

    counts, floor = used.sum(1), np.log(min_p) if min_p else -np.inf
    least, best_left = exact.masked_fill(chosen == 0, torch.inf).amin(1), rest[:, :vocabulary].amax(1)
    assert (counts <= top_k).all() and (best_left <= least + slack).all()
    assert ((least >= floor - 0.01 - slack) | (counts == 1)).all()
    assert ((best_left <= floor + 0.01 + slack) | (counts == top_k)).all()


def assert_equals_plain_pass(cache, teacher):
    contents = cache.contents
    for row in range(len(cache.corpus)):
        logits, states = plain_targets(teacher, cache.corpus.tree(row))
        for temperature in contents.temperatures:
            assert_sparse(cache.sparse(row, temperature), logits, temperature, contents.top_k, contents.min_p)
        for layer in contents.layers:
            error = 0.012 * float(states[layer].abs().max()) if contents.layer_dtype == "int8" else 1e-4
            torch.testing.assert_close(cache.layer(row, layer).float(), states[layer], rtol=2**-8, atol=error)
        if contents.last_hidden:
            torch.testing.assert_close(cache.head().logits(cache.last_hidden(row)), logits, rtol=1e-4, atol=2e-4)
