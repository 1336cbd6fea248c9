"""Each test fails if DeepSpeed changes what one of kdhpc's patches relies on. They share one launch of two ranks."""

import pytest
import torch
from torch import nn

from kdhpc.patches import deepspeed as patches
from tests.model import families
from tests.ranks import run_ranks

WHOLE = torch.arange(15.0).view(5, 3)  # two ranks do not divide it evenly
TOKENS = torch.tensor([[5, 6, 7]])


def engine_of(model, stage, **config):
    adam = torch.optim.AdamW([{"params": [weight]} for weight in model.parameters()])
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    return patches.import_deepspeed().initialize(model=model, optimizer=adam, config=config)[0]


def step(engine, inputs):
    engine.backward(engine(inputs).sum())
    engine.step()


def partitioning(mesh):
    ranges = []

    def read(start, stop):
        ranges.append((start, stop))
        return WHOLE.flatten()[start:stop]

    partitioner = patches.Partitioner(torch.float32, mesh.device, mesh.rank, on_host=False, gathers_singly=False)
    weight = partitioner.weight(WHOLE.shape, torch.float32, read)
    found = dict(ranges=ranges, shape=patches.whole_shape(weight), is_partitioned=patches.is_partitioned(weight))
    with patches.import_deepspeed().zero.GatheredParameters([weight]):
        found["gathered"] = weight.detach().clone()
    found["has_switch"] = hasattr(patches.import_deepspeed().zero.Init(), "allgather_sequential")
    return found | {"copy": patches.gathered_copy(weight, mesh.device, mesh.size).data}


def states(mesh, stage):
    model, utils = nn.Sequential(nn.Linear(3, 5, bias=False), nn.Linear(5, 3)), patches.import_deepspeed().utils
    engine = engine_of(model, stage)
    step(engine, torch.ones(3))
    if stage < 3:
        patches.relink_optimizer_state(engine)
    weight = model[1].weight  # of the optimizer's second group
    patches.set_state(weight, "weight", WHOLE.T.contiguous(), mesh.rank)
    patches.set_state(weight, "exp_avg", 2 * WHOLE.T.contiguous(), mesh.rank)
    return utils.safe_get_full_fp32_param(weight), utils.safe_get_full_optimizer_state(weight, "exp_avg")


def loss_scaling():
    patches.allow_float16_on_cpu()
    first, second = (engine_of(nn.Linear(3, 5), 2, fp16={"enabled": True}) for _ in range(2))
    for _ in range(3):
        step(first, torch.full((3,), 100.0).half())  # overflows
    fresh = dict(vars(second.optimizer.loss_scaler))
    patches.set_loss_scaler_state(second, patches.loss_scaler_state(first))
    return fresh, vars(first.optimizer.loss_scaler), vars(second.optimizer.loss_scaler)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    def forward(self, inputs):
        return self.layer(self.layer(inputs))


def leaf_gradients():
    torch.manual_seed(0)
    model, utils = Twice(), patches.import_deepspeed().utils
    expected = torch.autograd.grad(model(torch.ones(3)).sum(), list(model.parameters()))
    patches.gather_as_one(model.layer, reduce_as_one=False)
    engine = engine_of(model, 3)
    engine.backward(engine(torch.ones(3)).sum())
    return utils.z3_leaf_module(model.layer), [utils.safe_get_full_grad(each) for each in model.parameters()], expected


@torch.no_grad()
def tensor_parallel(mesh):
    model = families.model("llama")
    expected, width = model(TOKENS).logits, model.config.intermediate_size
    plan = {f"layers.*.mlp.{name}_proj": "colwise" for name in ("gate", "up")} | {"layers.*.mlp.down_proj": "rowwise"}
    reducers = patches.split_linear_layers(model.model, plan, mesh.size)
    shares = [module.weight.shape[1] / width for module in reducers]
    return shares, model(TOKENS).logits, expected


def use_all(mesh):
    patches.import_deepspeed()
    from deepspeed.comm.torch import build_shm_op

    return {
        "shared memory": build_shm_op(),
        "partitioning": partitioning(mesh),
        **{stage: states(mesh, stage) for stage in (2, 3)},
        "loss scaling": loss_scaling(),
        "leaf": leaf_gradients(),
        "tensor parallel": tensor_parallel(mesh),
    }


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(use_all, 2)


def test_no_shared_memory_operator_is_built(ranks):
    assert all(rank["shared memory"] is None for rank in ranks)


def test_each_rank_reads_its_own_slice_and_gathers_the_whole(ranks):
    assert [rank["partitioning"]["ranges"] for rank in ranks] == [[(0, 8)], [(8, 15)]]
    for found in (rank["partitioning"] for rank in ranks):
        assert found["is_partitioned"] and found["shape"] == WHOLE.shape and found["has_switch"]
        assert torch.equal(found["gathered"], WHOLE) and torch.equal(found["copy"], WHOLE)
    assert not patches.is_partitioned(nn.Linear(3, 5)) and patches.whole_shape(WHOLE) == WHOLE.shape


@pytest.mark.parametrize("stage", [2, 3])
def test_the_state_of_every_group_can_be_set_and_read(ranks, stage):
    for weight, moment in (rank[stage] for rank in ranks):
        assert torch.equal(weight, WHOLE.T) and torch.equal(moment, 2 * WHOLE.T)


def test_float16_runs_on_a_cpu_and_its_loss_scaler_is_restored_whole(ranks):
    fresh, used, restored = ranks[0]["loss scaling"]
    assert restored == used != fresh


def test_a_leaf_that_runs_twice_gets_both_gradients(ranks):
    is_leaf, gradients, expected = ranks[0]["leaf"]
    assert is_leaf
    torch.testing.assert_close(gradients, list(expected))


def test_split_layers_hold_half_and_compute_the_same(ranks):
    for shares, logits, expected in (rank["tensor parallel"] for rank in ranks):
        assert shares == [0.5, 0.5]
        torch.testing.assert_close(logits, expected)


def test_the_weights_that_a_model_wants_in_float32_are_named():
    model = families.model("llama")
    assert patches.float32_weights(model, torch.bfloat16) is None
    model._keep_in_fp32_modules_strict = ["input_layernorm"]
    pattern = patches.float32_weights(model, torch.bfloat16)
    assert pattern.search("model.layers.0.input_layernorm.weight") and not pattern.search("lm_head.weight")
