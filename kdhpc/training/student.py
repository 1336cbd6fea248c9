"""Lets a base model learn to end its turns.

A base model never saw its chat template's tokens. Their rows in the output head are nearly equal to each other and to
those of all other unseen tokens, so no hidden state can pick one of them out, and LoRA never changes those rows.
The model does know when a text ends. So an untrained end-of-turn token starts from the end-of-text token's row.

Gives a student its LoRA adapter, and saves the adapter as a PEFT folder.

The tokenizer, processor and generation files of a saved student: its source's, with what training changed.

The model that an arm trains: loaded, made ready to learn, and saved in the form of its source.
"""

import re
import shutil
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from kdhpc.data.corpus import Corpus
from kdhpc.data.tokenizer import OTHER_TOKENIZER_FILES, load_tokenizer, optional_json
from kdhpc.errors import KdhpcError
from kdhpc.files import read_json, write_json
from kdhpc.model.config import SIDE_FILES, TOKENIZER_SIDE_FILES
from kdhpc.model.loading import load_model, merge_adapter
from kdhpc.model.mesh import Mesh
from kdhpc.model.packed import PackedModel
from kdhpc.model.saving import copy_files, save_model
from kdhpc.model.sizes import model_sizes, sizes_of
from kdhpc.model.structure import decoder, decoder_layers, name_of, sees_more_than_text
from kdhpc.patches.deepspeed import import_deepspeed, is_partitioned, whole_shape
from kdhpc.progress import log
from kdhpc.spec.arm import Arm
from kdhpc.spec.sections import LoraSettings, StudentSettings
from kdhpc.training.arm import ADAPTER

# A row is untrained if another lies this near, as a share of its distance from the mean row. In SmolLM2-135M,
# `<|im_end|>` has 0.03, and 0.25 after instruction tuning. Ordinary tokens have more than 0.5.
NEARLY_EQUAL = 0.2
# The new row lies this much further from the mean row than the end-of-text row. Where that token's logit is 20 above
# the mean, as at the end of a text, the new one leads it by 4.
LEAD = 0.2
ROWS_AT_ONCE = 8192


def declared_end_tokens(folder: Path) -> list[int]:
    """The ids at which `generate` stops the model in `folder`."""
    config = optional_json(folder / "config.json")
    for section in (optional_json(folder / "generation_config.json"), config, config.get("text_config") or {}):
        if section.get("eos_token_id") is not None:
            return np.ravel(section["eos_token_id"]).tolist()
    return []


def initial_rows(head: Tensor, tokens: Sequence[int], end_of_text: int) -> dict[int, Tensor]:
    """A new row of `head` [vocabulary, hidden] for each of `tokens` that is untrained."""
    pieces = head.split(ROWS_AT_ONCE)
    mean = sum(piece.float().sum(0) for piece in pieces) / len(head)

    def is_untrained(token: int) -> bool:
        row = head[token].float()
        distances = torch.cat([(piece - row).norm(dim=1) for piece in pieces])
        distances[token] = torch.inf
        return bool(distances.min() < NEARLY_EQUAL * (row - mean).norm())

    known, rows = head[end_of_text].float(), {}
    for token in filter(is_untrained, tokens):
        step = known - mean
        if token != tokens[0]:  # such as the end of a tool call, which needs a direction of its own
            direction = torch.randn(len(step), generator=torch.Generator().manual_seed(token)).to(step.device)
            step = step.norm() * direction / direction.norm()
        rows[token] = (known + LEAD * step).to("cpu", head.dtype)
    return rows


def add_adapter(network: Any, lora: LoraSettings) -> Any:
    """Adds it in place, and returns peft's wrapper around `network`."""
    import peft
    from peft.tuners.lora import LoraLayer, ParamWrapper

    experts = _expert_weights(network, lora.modules)
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=0.0 if experts else lora.dropout,  # peft refuses it for fused experts
        target_modules=lora.modules,
        target_parameters=experts or None,
        exclude_modules=_left_out(network),
    )
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of ties and layouts that are handled
            adapted = peft.get_peft_model(network, config, autocast_adapter_dtype=False)
    except ValueError as error:
        raise KdhpcError(f"student.lora.modules: {error}") from None
    if hasattr(network.get_output_embeddings(), "base_layer"):
        raise KdhpcError("student.lora.modules: the output head cannot take an adapter. Leave it out.")
    if experts and lora.dropout:
        for layer in network.modules():
            if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
                layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
    return adapted


def _left_out(network: Any) -> str | None:
    """A pattern of the modules that get no adapter, whatever their names."""
    # Some routers are linear layers by their class, but return their choices too, which peft cannot add to.
    patterns = {
        rf".*\.{name.rpartition('.')[2]}"
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear) and "Router" in type(module).__name__
    }
    if sees_more_than_text(network):  # text never reaches the other parts
        patterns.add(rf"(?!{name_of(network, decoder(network))}\.).*")
    return "|".join(sorted(patterns)) or None


def _expert_weights(network: Any, modules: list[str] | str) -> list[str]:
    """Fused experts are no linear layers, and peft finds them by itself in only some families."""
    count, found = sizes_of(network.config.to_dict()).experts, set()
    for layer in decoder_layers(network):
        for name, weight in layer.named_parameters():
            shape = whole_shape(weight)
            if len(shape) == 3 and shape[0] == count and "conv" not in name:
                found.add(name)
    if isinstance(modules, str):
        return sorted(found)
    named = {*modules, *(["gate_up_proj"] if {"gate_proj", "up_proj"} & set(modules) else [])}
    return sorted(name for name in found if any(f".{name}".endswith(f".{each}") for each in named))


def adapted_weights(network: Any) -> int:
    """How many of the base model's values the adapter changes."""
    from peft.tuners.lora import LoraLayer, ParamWrapper

    layers = (layer for layer in network.modules() if isinstance(layer, LoraLayer))
    weights = (layer.get_param() if isinstance(layer, ParamWrapper) else layer.weight for layer in layers)
    return sum(whole_shape(weight).numel() for weight in weights)


def save_adapter(
    network: Any,
    settings: StudentSettings,
    source: Path,
    weights: Mapping[str, torch.Tensor],
    with_embeddings: bool,
    folder: Path,
) -> None:
    """`network` is the whole base model from `source`, and is left as it was. `weights` are the adapter's."""
    assert settings.lora is not None
    adapted = add_adapter(network, settings.lora)
    assert not network.load_state_dict(weights, strict=False).unexpected_keys
    config = adapted.active_peft_config
    from_hub = settings.model and source.parent.name == "snapshots" and not Path(settings.model).expanduser().is_dir()
    config.base_model_name_or_path, config.revision = (settings.model, source.name) if from_hub else (str(source), None)
    adapted.save_pretrained(folder, save_embedding_layers=with_embeddings)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank form; the model's card describes the adapter
    tqdm.set_lock(threading.RLock())  # or peft's hidden progress bar makes a semaphore, which is reported as leaked
    adapted.unload()


LICENCES = ("LICENSE*", "NOTICE*")
TEMPLATE = "chat_template.jinja"
SAMPLE_ROWS, SAMPLE_TOKENS = 16, 2048


def save_side_files(source: Path, corpus: Corpus, trust_remote_code: bool, folder: Path) -> None:
    """`folder` already has its config.json."""
    copy_files(source, (*SIDE_FILES, *LICENCES), folder)
    trained_with = corpus.folder / "tokenizer"
    # A decision's student reads text with its own tokenizer, and an imported cache may name none.
    if "stop_tokens" not in corpus.manifest or not trained_with.is_dir():
        return
    teachers = load_tokenizer(trained_with, trust_remote_code)
    has_own = any((source / name).is_file() for name in ("tokenizer.json", *OTHER_TOKENIZER_FILES))
    own = load_tokenizer(source, trust_remote_code) if has_own else None
    if own is None or not _splits_alike(own, teachers, corpus):
        for file in [file for pattern in TOKENIZER_SIDE_FILES for file in folder.glob(pattern)]:
            file.unlink(missing_ok=True)
        copy_files(trained_with, (*TOKENIZER_SIDE_FILES, "*.py"), folder)
        own = teachers
    stops, declared, special = corpus.manifest["stop_tokens"], declared_end_tokens(source), {}
    if not set(stops) <= set(declared):
        _set_end_tokens(folder, list(dict.fromkeys([*stops, *declared])))
    if stops and own.eos_token_id not in stops and stops[0] not in declared:
        special["eos_token"] = teachers.convert_ids_to_tokens(stops[0])
    if template := teachers.chat_template:
        # The template was rendered with the teacher's `bos_token` and the like, which must mean the same here.
        used = set(re.findall(r"\w+_token\b", str(template)))
        special |= {name: token for name, token in teachers.special_tokens_map.items() if name in used}
        if isinstance(template, str) and template != own.chat_template:
            _set_template(folder, template)
    if special := {name: token for name, token in special.items() if own.special_tokens_map.get(name) != token}:
        _update(folder / "tokenizer_config.json", special)
        if (folder / "special_tokens_map.json").exists():
            _update(folder / "special_tokens_map.json", special)


def _splits_alike(own: Any, teachers: Any, corpus: Corpus) -> bool:
    """Tokenizers with the same ids may still cut text differently, and the student learnt the teacher's way."""
    texts = [teachers.decode(corpus.first_path(row)[:SAMPLE_TOKENS]) for row in range(min(len(corpus), SAMPLE_ROWS))]
    first, second = (each(texts, add_special_tokens=False, verbose=False).input_ids for each in (own, teachers))
    return first == second and teachers.get_vocab().items() <= own.get_vocab().items()


def _update(path: Path, changes: dict[str, Any]) -> None:
    write_json(path, optional_json(path) | changes)


def _set_template(folder: Path, template: str) -> None:
    """In each place where the source had one, since loaders differ in which they read first."""
    (folder / TEMPLATE).write_text(template, encoding="utf-8", newline="")
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        if "chat_template" in optional_json(folder / name):
            _update(folder / name, {"chat_template": template})


def _set_end_tokens(folder: Path, tokens: list[int]) -> None:
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config
    for section in (config, text):
        if section is text or "eos_token_id" in section:
            section["eos_token_id"] = tokens if isinstance(section.get("eos_token_id"), list) else tokens[0]
    write_json(folder / "config.json", config)
    generation = optional_json(folder / "generation_config.json")
    generation = generation or {key: text[key] for key in ("bos_token_id", "pad_token_id") if key in text}
    generation.pop("_from_model_config", None)  # or it would be rebuilt from the config when loaded
    write_json(folder / "generation_config.json", generation | {"eos_token_id": tokens})


# The errors of stochastic rounding cancel over many weights. Over fewer, they can take some percent of the gain.
FEWEST_ROUNDED_WEIGHTS = 1_000_000


class Student(torch.nn.Module):
    def __init__(self, folder: Path, arm: Arm, corpus: Corpus, mesh: Mesh) -> None:
        super().__init__()
        self.folder, self.settings, self.corpus = folder, arm.student, corpus
        self.dtype: torch.dtype = getattr(torch, arm.train.dtype)
        self.sizes = model_sizes(folder, arm.student.config)
        network = load_model(folder, arm.student, self.dtype, mesh, partitioned=arm.train.zero == 3)
        self._end_rows = self._initialise_end_tokens(network, mesh) if arm.student.init_end_token else {}
        if arm.student.lora:
            add_adapter(network, arm.student.lora)
            # ZeRO-3 lets go of a layer too early in the backward pass if the layer's input needs no gradient.
            network.enable_input_require_grads()
        elif sees_more_than_text(network):  # text gives the other parts no gradient, and weight decay would shrink them
            network.requires_grad_(False)
            decoder(network).requires_grad_(True)
            network.get_output_embeddings().requires_grad_(True)
        self.packed = PackedModel(network, mesh)

    @property
    def network(self) -> Any:
        return self.packed.model

    @torch.no_grad()
    def _initialise_end_tokens(self, network: Any, mesh: Mesh) -> dict[int, torch.Tensor]:
        """Returns the rows of the head that it replaced."""
        declared = declared_end_tokens(self.folder)
        new = [token for token in self.corpus.manifest.get("stop_tokens") or () if token not in declared]
        if not new or not declared or not 0 <= declared[0] < self.sizes.vocabulary:
            return {}
        head = network.get_output_embeddings()
        gathered = import_deepspeed().zero.GatheredParameters if is_partitioned(network) else None
        with gathered(list(head.parameters()), modifier_rank=0) if gathered else nullcontext():
            rows = mesh.from_first(initial_rows(head.weight, new, declared[0]) if mesh.is_first else {})
            self._put_rows(head, rows)
        if rows and mesh.is_first:
            ids = ", ".join(map(str, rows))
            log(f"The student never learnt the end-of-turn token ({ids}), which starts from its end-of-text token.")
        return rows

    @torch.no_grad()
    def _put_rows(self, head: Any, rows: dict[int, torch.Tensor]) -> None:
        for token, row in rows.items():
            head.weight[token] = row
            if head.bias is not None:
                head.bias[token] = head.bias[declared_end_tokens(self.folder)[0]]

    def save(self, folder: Path, weights: dict[str, torch.Tensor]) -> None:
        """`weights` are the network's trained parameters, whole and on the host."""
        if not self.settings.lora:
            self._save(folder, self._completed(weights), self.dtype)
            return
        base = self._source()
        self._put_rows(base.get_output_embeddings(), self._end_rows)
        save_adapter(base, self.settings, self.folder, weights, bool(self._end_rows), folder / ADAPTER)
        self.save_merged(folder, base)

    def save_merged(self, folder: Path, base: Any = None) -> None:
        """Merges the adapter that is saved in `folder`, so that the check of the model also covers those files."""
        base, dtype = base or self._source(), self.dtype
        if adapted_weights(self.network) < FEWEST_ROUNDED_WEIGHTS:
            base, dtype = base.float(), torch.float32
        merge_adapter(base, folder / ADAPTER, self.settings)
        self._save(folder, base.state_dict(), dtype)
        copy_files(folder, SIDE_FILES, folder / ADAPTER)  # its base model may lack the template and the end token

    def _save(self, folder: Path, weights: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        save_model(self.folder, self.settings, weights, dtype, folder)
        save_side_files(self.folder, self.corpus, self.settings.trust_remote_code, folder)

    def _source(self) -> Any:
        return load_model(self.folder, self.settings, self.dtype, Mesh(), partitioned=False)

    def _completed(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """With the frozen weights, the stored buffers, and each tied weight under all of its names."""
        frozen = any(not weight.requires_grad for weight in self.network.parameters())
        whole = self._source().state_dict() if frozen else {}
        trained = {id(weight): weights[name] for name, weight in self.network.named_parameters() if name in weights}
        for name, tensor in self.network.state_dict(keep_vars=True).items():
            if id(tensor) in trained:
                whole[name] = trained[id(tensor)]
            elif not isinstance(tensor, torch.nn.Parameter):
                whole[name] = tensor.cpu()
        return whole
