"""Latent thinking on a GPU: compiled first passes, fused attention, and bfloat16."""

import copy

import pytest
import torch

from kdhpc.model.mesh import Mesh
from kdhpc.model.packed import PackedModel
from kdhpc.model.self_check import verify_model
from kdhpc.tasks.decision.decider import Additions, Decider, widths_of
from kdhpc.tasks.decision.settings import ThinkSettings
from tests.tasks.decision.building import backbone, decisions
from tests.tasks.decision.test_decider import gradients, prompts_of

GPU = torch.device("cuda")


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_margins_and_gradients_are_those_of_float32_on_the_cpu(family, checkpointing):
    model, tokenizer = backbone(family, hidden_size=256, initializer_range=0.04)
    found = []
    for device, dtype in (torch.device("cpu"), torch.float32), (GPU, torch.bfloat16):
        packed = PackedModel(copy.deepcopy(model).to(device, dtype), Mesh(device=device))
        verify_model(packed)
        packed.set_checkpointing(checkpointing)
        additions = Additions(ThinkSettings(gate=0.02), False, *widths_of(packed)).to(device, dtype)
        decider = Decider(packed, additions, tokenizer)
        decider.verify()
        assert decider.takes_packs == (family == "llama")
        margins = decider(decider.batch(prompts_of(decider, decisions(12))), [4]).margins[4]
        named = gradients(decider, margins.sum())
        named.pop("bert.embeddings.token_type_embeddings.weight", None)  # one row, which sums all tokens in 16 bits
        flat = torch.cat([gradient.flatten() for gradient in named.values()])
        found.append((margins.float().cpu(), flat.float().cpu()))
    for expected, actual in zip(*found, strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()
