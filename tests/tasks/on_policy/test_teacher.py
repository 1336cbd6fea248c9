import numpy as np
import pytest
import torch
import transformers

from kdhpc.data.packing import CONTEXT, PROSE, Tree
from kdhpc.errors import KdhpcError
from kdhpc.model.mesh import Mesh
from kdhpc.spec.sections import TeacherSettings
from kdhpc.tasks.on_policy.teacher import LiveTeacher


def paths(*lengths):
    """Each with three tokens of context."""
    chance = np.random.default_rng(0)
    kinds = (np.array([CONTEXT] * 3 + [PROSE] * (length - 3), np.uint8) for length in lengths)
    return [
        Tree(chance.integers(200, size=len(own), dtype="i4"), own, np.arange(len(own), dtype="i4")) for own in kinds
    ]


@pytest.fixture(scope="module")
def teacher(tiny_models):
    live = LiveTeacher(tiny_models[0], TeacherSettings(model=str(tiny_models[0]), dtype="float32"), Mesh())
    live.load_beside(0)
    return live


def refusing(teacher, tokens):
    def hook(_, inputs):
        if inputs[0].numel() > tokens:
            raise torch.OutOfMemoryError

    return teacher.model.packed.model.get_input_embeddings().register_forward_pre_hook(hook)


@torch.no_grad()
def test_packs_that_do_not_fit_are_halved_and_give_the_plain_states(teacher, tiny_models):
    trees, plain = paths(30, 12, 25, 40, 8), transformers.AutoModel.from_pretrained(tiny_models[0])
    with refusing(teacher, 50):
        labelled = teacher.label(trees)
    for tree, example in zip(trees, labelled, strict=True):
        expected = plain(torch.from_numpy(tree.tokens).long()[None])[0][0, 2:-1]
        torch.testing.assert_close(example.states, expected, atol=1e-4, rtol=1e-4)
    with refusing(teacher, 35), pytest.raises(KdhpcError, match="single episode of 40 tokens"):
        teacher.label(trees)
    assert teacher.label([]) == []


def test_a_teacher_that_keeps_its_form_is_loaded_once(teacher):
    model, alone = teacher.model, teacher.load_beside(0)
    assert teacher.load_beside(10**6).room == alone.room - 10**6
    assert teacher.model is model
