"""Each test fails if transformers changes what one of kdhpc's patches relies on."""

import subprocess
import sys
import threading

import jinja2
import pytest
import torch
import transformers
from safetensors import safe_open
from tqdm import tqdm

from kdhpc.patches import transformers as patches
from tests.model import families

TOKENS = torch.tensor([[5, 6, 7]])


def test_attention_is_switched_for_the_block_alone():
    model, calls = families.model("llama"), []

    def counting(module, query, *_, **__):
        calls.append(module)
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register("counting", counting)
    with patches.using_attention(model.config, "counting"):
        model(TOKENS)
    model(TOKENS)
    assert len(calls) == model.config.num_hidden_layers
    model.set_attn_implementation("eager")
    assert patches.attention_implementation(model.config) == "eager"


def test_models_that_bypass_the_attention_interface_are_known():
    assert patches.uses_attention_interface(families.model("llama"))
    assert not patches.uses_attention_interface(families.model("bloom"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_routers_give_the_logits_that_the_model_reports(family):
    model, caught = families.model(family), []
    for name, module in model.model.layers.named_modules():
        if (index := patches.router_output_index(model.model, name, module)) is not None:
            module.register_forward_hook(lambda _, __, output, index=index: caught.append(output[index]))
    reported = model(TOKENS, output_router_logits=True).router_logits
    assert len(caught) == model.config.num_hidden_layers and all(map(torch.equal, caught, reported))


def test_saving_undoes_the_conversions_that_the_model_remembers(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        families.save(tmp_path / "source", "llama"), key_mapping={"lm_head": "lm_head"}
    )
    model._weight_conversions[:] = [transformers.core_model_loading.WeightRenaming("stored_head", "lm_head")]

    def saved_keys():
        model.save_pretrained(tmp_path / "saved")
        with safe_open(tmp_path / "saved" / "model.safetensors", "pt") as file:
            return file.keys()

    assert "stored_head.weight" in saved_keys()
    patches.forget_weight_conversions(model)
    assert "lm_head.weight" in saved_keys()


def test_a_random_model_has_the_class_and_type_that_are_asked_for():
    model = patches.random_model(transformers.LlamaModel, families.model("llama").config, torch.bfloat16)
    assert type(model) is transformers.LlamaModel and model.dtype == torch.bfloat16


def test_a_kept_generation_config_no_longer_counts_as_derived():
    values = transformers.GenerationConfig.from_model_config(families.model("llama").config).to_dict()
    assert transformers.GenerationConfig.from_dict(dict(values))._from_model_config
    patches.keep_generation_config(values)
    assert not transformers.GenerationConfig.from_dict(values)._from_model_config


def test_the_template_environment_is_a_copy_of_the_sandbox_with_its_additions():
    environment = patches.chat_template_environment()
    template = environment.from_string("{% for one in values %}{{ one | tojson }}{% break %}{% endfor %}")
    assert template.render(values=["<é>", 1]) == '"<é>"' and environment is not patches.chat_template_environment()
    with pytest.raises(jinja2.exceptions.SecurityError):
        environment.from_string("{{ values.append(1) }}").render(values=[])
    with pytest.raises(jinja2.TemplateError, match="no system role"):
        environment.from_string("{{ raise_exception('no system role') }}").render()


def test_progress_bars_use_a_lock_that_is_no_semaphore():
    patches.use_thread_lock_for_progress_bars()
    assert type(tqdm(disable=True).get_lock()) is type(threading.RLock())


def test_it_loads_without_torch():
    script = "import sys, kdhpc.patches.transformers; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
