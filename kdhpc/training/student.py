"""The model that an arm trains: loaded, given its adapter, and saved so that `from_pretrained` opens it."""

import copy
from pathlib import Path
from typing import Any

import torch

from kdhpc.data.corpus import Corpus
from kdhpc.errors import KdhpcError
from kdhpc.model.loading import load_model
from kdhpc.model.packed import PackedModel
from kdhpc.model.ranks import Ranks
from kdhpc.model.sizes import model_sizes
from kdhpc.spec.arm import Arm


class Student(torch.nn.Module):
    def __init__(self, folder: Path, arm: Arm, corpus: Corpus, ranks: Ranks) -> None:
        super().__init__()
        self.folder, self.settings, self.corpus = folder, arm.student, corpus
        self.dtype: torch.dtype = getattr(torch, arm.train.dtype)
        self.sizes = model_sizes(folder, arm.student.config)
        network = load_model(folder, arm.student, self.dtype, ranks, partitioned=arm.train.zero == 3)
        if arm.student.lora:
            self._with_adapter(network)
            # ZeRO-3 lets go of a layer too early in the backward pass if the layer's input needs no gradient.
            network.enable_input_require_grads()
        self.packed = PackedModel(network, ranks)

    @property
    def network(self) -> Any:
        return self.packed.model

    def _with_adapter(self, network: Any) -> Any:
        """Adds the adapter to `network` in place, and returns peft's wrapper around it."""
        import peft

        lora = self.settings.lora
        assert lora is not None
        config = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=lora.modules
        )
        try:
            adapted = peft.get_peft_model(network, config, autocast_adapter_dtype=False)
        except ValueError as error:
            raise KdhpcError(f"student.lora.modules: {error}") from None
        if hasattr(network.get_output_embeddings(), "base_layer"):
            raise KdhpcError("student.lora.modules: the output head cannot take an adapter. Leave it out.")
        return adapted

    def save(self, folder: Path, weights: dict[str, torch.Tensor]) -> None:
        """`weights` are the network's trained parameters, whole and on the host."""
        if self.settings.lora:
            network = load_model(self.folder, self.settings, self.dtype, Ranks(), partitioned=False)
            adapted = self._with_adapter(network)
            assert not network.load_state_dict(weights, strict=False).unexpected_keys
            adapted.save_pretrained(folder / "adapter")
            adapted.merge_and_unload().save_pretrained(folder)
        else:
            stored = self.network.state_dict().keys()
            buffers = {name: buffer.cpu() for name, buffer in self.network.named_buffers() if name in stored}
            self.network.save_pretrained(folder, state_dict=weights | buffers)
        self._save_how_it_speaks(folder)

    def _save_how_it_speaks(self, folder: Path) -> None:
        """The template that it was trained with, and its end-of-turn tokens, which a base model does not stop at."""
        from transformers import AutoTokenizer

        source = self.corpus.folder / "tokenizer"
        tokenizer = AutoTokenizer.from_pretrained(
            source if source.is_dir() else self.folder, trust_remote_code=self.settings.trust_remote_code
        )
        if stops := self.corpus.manifest.get("stop_tokens"):
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
            config = copy.deepcopy(self.network.config)
            config.get_text_config().eos_token_id = stops[0]
            config.save_pretrained(folder)
            generation = copy.deepcopy(self.network.generation_config)
            own = generation.eos_token_id
            generation.eos_token_id = list(dict.fromkeys([*stops, *([own] if isinstance(own, int) else own or [])]))
            generation._from_model_config = False  # or it would be rebuilt from the config when loaded
            generation.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)
