"""What must hold before work starts. None of it loads weights."""

from collections.abc import Iterable
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from kdhpc.errors import KdhpcError
from kdhpc.model.config import read_config, require_loadable
from kdhpc.pipeline.run import Run
from kdhpc.plugins import require_defined
from kdhpc.spec.sections import ModelSettings


def check(run: Run, site: Any = None) -> None:
    """Refuses a job that cannot work, from its settings, configs and tokenizers."""
    from kdhpc.cache.format import read_cache_manifest, require_contents
    from kdhpc.data.tokenizer import require_same_vocabulary

    job, outputs = run.job, run.outputs
    _require_models_load(run)
    _require_lora_modules(run)
    tokenizers = {
        corpus: run.inputs.model_folder(outputs.untrained(teacher)) for corpus, (_, teacher) in outputs.corpora.items()
    }
    if job.cache.path and (outputs.corpus / "tokenizer").is_dir():  # an imported cache may name none
        tokenizers[outputs.corpus] = outputs.corpus / "tokenizer"
    students = {run.inputs.model_folder(job.first_student(name)) for name in job.arms}
    for tokenizer, student in product(sorted(set(tokenizers.values())), sorted(students)):
        if job.task == "chat":  # a decision's student has its own tokens, and only options and slots must line up
            require_same_vocabulary(tokenizer, student)
    if job.cache.path and outputs.corpus not in tokenizers:
        _require_ids_fit(run, read_cache_manifest(outputs.cache)["vocabulary_size"])
    if job.teacher:
        _require_layers(run, job.teacher, outputs.contents.layers, "The teacher")
    for name, arm in outputs.arms.items():
        if job.cache.path and arm.reads_cache:
            require_contents(
                outputs.cache,
                arm.needs(outputs.contents),
                f"Arm '{name}'",
                top_k=bool(arm.temperatures) and job.task == "chat",
            )
        layers = [layer for term in arm.loss.values() for layer in term.layers]
        _require_layers(run, outputs.student_of(name), layers, f"The student of arm '{name}'")
        for viewer in arm.train.log_to:
            if find_spec(viewer) is None:
                raise KdhpcError(f"train.log_to: {viewer} is not installed. Run `pip install {viewer}`.")
        for reference in arm.plugins:
            require_defined(reference)
    if site is not None:
        from kdhpc.planning.estimate import require_feasible

        require_feasible(run, site)


def _require_models_load(run: Run) -> None:
    """A student is first loaded after the teacher has run, and a rehearsal's tiny models hide these faults."""
    job, outputs = run.job, run.outputs
    teachers = [job.teacher if job.teaches else None, *(arm.teacher for arm in job.arms.values())]
    models: list[tuple[str, ModelSettings, bool]] = []
    models += [("teacher", one, one.sharding in ("zero3", "offload")) for one in teachers if one]
    models += [("student", outputs.student_of(name), arm.train.zero == 3) for name, arm in job.arms.items()]
    checked = set()
    for role, model, sharded in models:
        folder = run.inputs.model_folder(outputs.untrained(model))
        saved_with = outputs.overrides_of(outputs.student_of(model.arm)) if model.arm else {}
        if not model.arm:  # an arm's result is never quantised
            require_loadable(read_config(folder) | model.config, f"The {role} {model.model}", sharded)
        if model.config and (key := repr((folder, saved_with, model.config))) not in checked:
            from kdhpc.model.loading import require_overrides_fit  # which needs torch

            if "tie_word_embeddings" in model.config and run.inputs.reads_weights:  # only the files can tell
                run.inputs.fetch(outputs.untrained(model))
            require_overrides_fit(folder, model, saved_with, role)
            checked.add(key)


def _require_lora_modules(run: Run) -> None:
    outputs, students = run.outputs, {}
    for name, arm in run.job.arms.items():
        if arm.student.lora and isinstance(arm.student.lora.modules, list):
            own = outputs.student_of(name)
            student = outputs.untrained(own).model_copy(update={"config": outputs.overrides_of(own)})
            students[repr((student, arm.student.lora.modules))] = student, arm.student.lora
    for student, lora in students.values():
        from kdhpc.model.loading import empty_model, load_config
        from kdhpc.training.student import add_adapter

        add_adapter(empty_model(load_config(run.inputs.model_folder(student), student), student), lora)


def _require_ids_fit(run: Run, ids: int) -> None:
    for name in run.job.arms:
        if (known := run.outputs.sizes_of(run.outputs.student_of(name)).vocabulary) < ids:
            raise KdhpcError(
                f"The cache holds token {ids - 1}, and the student of arm '{name}' has only {known} tokens."
            )


def _require_layers(run: Run, model: ModelSettings, layers: Iterable[int], who: str) -> None:
    for layer in layers:
        if not -1 <= layer < (count := run.outputs.sizes_of(model).layers):
            raise KdhpcError(f"{who} has no layer {layer}: it has 0 to {count - 1}, and -1 for the embeddings.")


def require_rows_fit(run: Run) -> None:
    """No model is run past its context length."""
    from kdhpc.data.corpus import Corpus

    for folder in {run.outputs.corpus, *run.outputs.corpora}:
        corpus = Corpus(folder)
        row = int(corpus.rows["longest"].argmax())
        require_length_fits(run, folder, int(corpus.rows["longest"][row]), str(corpus.record(row).get("source")))


def require_length_fits(run: Run, corpus: Path, longest: int, source: str) -> None:
    # Every student is measured on whole held-out conversations, whatever its own train.max_tokens.
    models = {f"the student of arm '{name}'": run.outputs.student_of(name) for name in run.job.arms}
    if run.job.task == "decision":  # its students count their own tokens, and its teacher may never run
        models = {}
    if corpus in run.outputs.corpora and (run.job.task == "chat" or run.job.teaches):
        models = {"the teacher": run.outputs.corpora[corpus][1], **models}
    for who, model in models.items():
        if (context := run.outputs.sizes_of(model).context) and longest > context:
            raise KdhpcError(
                f"The conversation at {source} has {longest:,} tokens, and {who} reads at most {context:,}. "
                f"Set data.max_tokens to {context} or less, or extend the context under the model's `config`."
            )
