import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from kdhpc.data.packing import Tree
from kdhpc.errors import KdhpcError
from kdhpc.model import kernels
from kdhpc.model.kernels import masked_attention
from tests import tiny
from tests.model import families
from tests.model.families import error, gradients, packed_logits, plain_logits, verified


def path_of(length, supervised_from=1, seed=0):
    tokens = np.random.default_rng(seed).integers(3, 256, length, dtype=np.int32)
    return Tree.from_paths([(tokens, (np.arange(length) >= supervised_from).astype(np.uint8))])


@pytest.mark.parametrize("family", ["qwen3", "granite", "qwen3_next"])
def test_layers_are_the_raw_outputs_at_targets_or_at_all_nodes(family):
    model, forest = families.model(family), families.trees()
    packed, seen = verified(model), {}
    pack = packed.pack(forest)
    everywhere, at_targets = packed(pack, [-1, 0, 1], "all"), packed(pack, [1, -1])
    assert at_targets.layers.keys() == {1, -1}
    assert all(error(states, everywhere.layers[at][pack.predictors]) < 1e-5 for at, states in at_targets.layers.items())

    model.model.layers[1].register_forward_hook(lambda _, __, output: seen.update(raw=output))
    for tree, placed in zip(forest, pack.nodes_of, strict=True):
        for nodes, _ in tree.paths():
            plain = model(torch.as_tensor(tree.tokens[nodes])[None].long(), output_hidden_states=True).hidden_states
            found = [*(everywhere.layers[at] for at in (-1, 0, 1)), everywhere.last]
            for states, expected in zip(found, [*plain[:2], seen["raw"], plain[2]], strict=True):
                assert error(states[placed[nodes]], expected[0]) < 1e-5
    with pytest.raises(KdhpcError, match="no layer 2"):
        packed(pack, [2])


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "phi3"])
def test_padding_for_cudnn_changes_nothing(family):
    # It reaches past GPT-2's learnt positions, and past the length at which Phi-3 changes its frequencies.
    model, forest = families.model(family, max_position_embeddings=100), families.trees()
    packed = verified(model)
    packed.method = replace(packed.method, block=128)
    pack = families.aligned(packed, forest)
    assert pack.depth.max() > 100
    logits = packed.with_head(packed(pack).last, lambda hidden, head: head.logits(hidden))
    assert error(logits, plain_logits(model, forest)) < 2e-5


def test_the_last_layer_skips_what_nothing_reads():
    model, rows = families.model("llama"), []
    packed, forest = verified(model), [path_of(300, supervised_from=290)]
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_hook(lambda _, __, output: rows.append(output.shape[1]))
    assert error(packed_logits(packed, forest), plain_logits(model, forest)) < 2e-5
    assert rows[:2] == [300, 12]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_nothing_grows_with_the_square_of_a_long_row(family, monkeypatch):
    monkeypatch.setattr("kdhpc.model.kernels.MOST_SCORES", {"cpu": 2**18})

    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    packed = verified(families.model(family))
    with Largest() as largest:
        packed(packed.pack([path_of(1200)])).last.sum().backward()
    assert 1200 * 64 <= largest.values <= 2**18


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_router_loss_is_the_switch_loss_over_real_tokens(family, checkpointing):
    model, forest = families.model(family, router_aux_loss_coef=0.5).train(), [path_of(30), path_of(21, seed=1)]
    packed = verified(model)
    packed.set_checkpointing(checkpointing)
    packed.method = replace(packed.method, block=8)
    actual = packed(families.aligned(packed, forest)).router_loss
    got = gradients(model, actual)

    outputs = [model(torch.as_tensor(tree.tokens)[None].long(), output_router_logits=True) for tree in forest]
    probabilities = torch.cat([logits for output in outputs for logits in output.router_logits]).softmax(-1)
    load = torch.bincount(probabilities.topk(2).indices.flatten(), minlength=4) / len(probabilities)
    expected = 0.5 * 4 * (load * probabilities.mean(0)).sum()
    assert error(actual, expected) < 1e-5
    assert all(error(got[name], wanted) < 1e-3 for name, wanted in gradients(model, expected).items())
    assert packed(packed.idle_pack()).router_loss == 0 == packed.eval()(packed.pack(forest)).router_loss


def test_attention_dropout_is_applied_and_is_the_same_when_recomputed(capsys):
    model, forest = families.model("llama", attention_dropout=0.5).train(), families.trees()
    packed, results = verified(model), []
    assert model.training and "attention dropout" in capsys.readouterr().out
    for checkpointing in False, True:
        torch.manual_seed(0)
        packed.set_checkpointing(checkpointing)
        logits = packed_logits(packed, forest)
        results.append(gradients(model, logits))
    assert all(torch.equal(results[0][name], results[1][name]) for name in results[0])
    assert error(logits, plain_logits(model.eval(), forest)) > 0.1


def test_later_tokens_can_start_from_embeddings_and_earlier_keys():
    model, whole = families.model("mistral"), path_of(40, supervised_from=36)
    packed, earlier = verified(model), {}
    packed(packed.pack([Tree(whole.tokens[:35], whole.kinds[:35], whole.depth[:35])]), keys_and_values=earlier)

    def attention(layer, query, key, value, options):
        key, value = (torch.cat(pair, dim=1) for pair in zip(earlier[layer], (key, value), strict=True))
        back = torch.arange(35, 39)[:, None] - torch.arange(39)
        states = (each.transpose(1, 2) for each in (query, key, value))
        visible = (back >= 0) & (back < options.reach.window)
        return masked_attention(*states, visible, options.scale, None, None, 0.0).transpose(1, 2)

    embeddings = model.get_input_embeddings()(torch.as_tensor(whole.tokens[35:39]))
    actual = model.lm_head(packed.from_embeddings(embeddings, torch.arange(35, 39), attention).last)
    got, expected = gradients(model, actual), plain_logits(model, [whole])
    assert error(actual, expected) < 2e-5
    assert all(error(got[name], wanted) < 1e-4 for name, wanted in gradients(model, expected).items())


def test_the_model_stays_the_stock_model(tmp_path):
    model, prompt = families.model("qwen3"), torch.tensor([[5, 6, 7]])
    before, state = model.generate(prompt, max_new_tokens=5, do_sample=False), torch.get_rng_state()
    packed = verified(model)
    packed_logits(packed, families.trees())
    assert torch.equal(state, torch.get_rng_state())
    with packed.plain() as plain:
        assert torch.equal(plain.generate(prompt, max_new_tokens=5, do_sample=False), before)
    model.save_pretrained(tmp_path)
    assert "kdhpc" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))
    assert model.config._attn_implementation == "sdpa" and all("forward" not in vars(m) for m in model.modules())


def test_a_row_past_the_context_is_refused():
    packed = verified(families.model("llama", max_position_embeddings=50))
    packed.pack([path_of(50)])
    with pytest.raises(KdhpcError, match="51 tokens"):
        packed.pack([path_of(51)])


def test_a_scale_before_the_head_is_measured_and_other_transforms_are_refused():
    model, forest = families.model("llama"), families.trees()
    hook = model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] / 3)
    packed, expected = verified(model), plain_logits(model, forest)
    hook.remove()
    assert error(packed_logits(packed, forest), expected) < 2e-5

    model.register_forward_hook(lambda _, __, output: replace(output, logits=output.logits.clamp(-5, 5)))
    with pytest.raises(KdhpcError, match="LlamaForCausalLM is not supported"):
        verified(model)


def test_an_undeclared_mixing_of_tokens_is_noticed(capsys):
    model, forest = families.model("llama"), families.trees()
    model.model.layers[0].register_forward_hook(lambda _, __, output: output + 0.05 * output.cumsum(1))
    assert error(packed_logits(verified(model), forest), plain_logits(model, forest)) < 2e-5
    assert "one path at a time: a trial differs" in capsys.readouterr().out


def test_an_unknown_attention_argument_means_the_models_own_attention(capsys):
    model = families.model("llama")
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"novelty": 3}), with_kwargs=True)
    assert verified(model).method.attention == "sdpa"
    assert "'novelty'" in capsys.readouterr().out


def test_a_wrong_kernel_is_left_out(monkeypatch, capsys):
    real, model, forest = kernels._call, families.model("llama"), families.trees()
    monkeypatch.setattr(kernels, "_call", lambda query, key, value, _, scale: real(query, key, value, False, scale))
    assert error(packed_logits(verified(model), forest), plain_logits(model, forest)) < 2e-5
    assert "does without fused attention" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt_oss", "gemma2"])
def test_rounding_in_bfloat16_is_not_taken_for_a_fault(family):
    method = verified(families.model(family).bfloat16()).method
    assert method.shares_prefixes and method.skips_unread


def test_a_masked_model_keeps_its_own_attention():
    config = tiny.model("bert").config
    config.architectures = ["BertForMaskedLM"]
    packed = verified(transformers.AutoModelForMaskedLM.from_config(config))
    assert not packed.is_fast and packed.method.attention == "sdpa"
