"""What must hold before work starts. None of it loads weights."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from kdhpc.errors import KdhpcError
from kdhpc.pipeline.graph import Stage
from kdhpc.pipeline.run import Run
from kdhpc.spec.models import ModelSettings


def check(run: Run, site: Any = None) -> None:
    """Refuses a job that cannot work, from its settings, configs and tokenizers."""
    from kdhpc.data.vocabulary import require_same_vocabulary

    job, outputs = run.job, run.outputs
    if job.data:
        run.inputs.data_files(job.data)
    if job.teacher:
        tokenizer = run.inputs.model_folder(outputs.untrained(job.teacher))
        _require_layers(run, job.teacher, job.contents.layers, "The teacher")
    else:
        tokenizer = outputs.corpus / "tokenizer"
        _require_given_cache_suffices(run)
    students = {run.inputs.model_folder(job.first_student(name)) for name in job.arms}
    for student in sorted(students) if tokenizer.is_dir() else ():
        require_same_vocabulary(tokenizer, student)
    for name, arm in job.arms.items():
        layers = [layer for term in arm.loss.values() for layer in term.layers]
        _require_layers(run, outputs.student_of(name), layers, f"The student of arm '{name}'")
        for viewer in arm.train.log_to:
            if find_spec(viewer) is None:
                raise KdhpcError(f"train.log_to: {viewer} is not installed. Run `pip install {viewer}`.")


def sizes_of(run: Run, model: ModelSettings) -> Any:
    from kdhpc.model.sizes import model_sizes

    first = run.outputs.untrained(model)
    return model_sizes(run.inputs.model_folder(first), first.config | model.config)


def _require_layers(run: Run, model: ModelSettings, layers: Iterable[int], who: str) -> None:
    for layer in layers:
        if not -1 <= layer < (count := sizes_of(run, model).layers):
            raise KdhpcError(f"{who} has no layer {layer}: it has 0 to {count - 1}, and -1 for the embeddings.")


def _require_given_cache_suffices(run: Run) -> None:
    from kdhpc.cache.reader import require_contents

    for name, arm in run.job.arms.items():
        if arm.reads_cache:
            require_contents(run.outputs.cache, arm.needs(run.outputs.contents), f"arm '{name}'")


def require_rows_fit(run: Run) -> None:
    """No model is run past its context length."""
    from kdhpc.data.corpus import Corpus

    corpus = Corpus(run.outputs.corpus)
    row = int(corpus.rows["longest"].argmax())
    require_length_fits(run, int(corpus.rows["longest"][row]), str(corpus.record(row).get("source")))


def require_length_fits(run: Run, longest: int, source: str) -> None:
    # Every student reads whole held-out conversations, whatever its own train.max_tokens.
    models: dict[str, ModelSettings] = {
        f"the student of arm '{name}'": run.outputs.student_of(name) for name in run.job.arms
    }
    for who, model in ({"the teacher": run.job.teacher} | models).items():
        if model is not None and (context := sizes_of(run, model).context) and longest > context:
            raise KdhpcError(
                f"The conversation at {source} has {longest:,} tokens, and {who} reads at most {context:,}. "
                f"Set data.max_tokens to {context} or less, or extend the context under the model's `config`."
            )


def require_done(run: Run, names: Iterable[str]) -> None:
    for stage in run.stages():
        if stage.name in names and not run.is_done(stage):
            command = " ".join(stage.command(run.job_file))
            raise KdhpcError(f"{stage.name} has not finished. Run `kdhpc {command}`, or `kdhpc run {run.job_file}`.")


def require_unchanged(run: Run, stage: Stage) -> None:
    """A queued job must not store, under the keys of its submission, the result of files that have changed since."""
    job, now = run.job, run.inputs.afresh()
    if stage.kind == "prepare" and job.data and job.teacher:
        now.data_digest(job.data)
        now.tokenizer(run.outputs.untrained(job.teacher))
    elif stage.kind == "teach" and job.teacher:
        now.weights(run.outputs.untrained(job.teacher))
    for name in [stage.arm] if stage.arm else job.arms if stage.kind == "evaluate" else ():
        now.weights(job.first_student(name))
        for reference in job.arms[name].plugins if stage.arm else ():
            now.plugin(reference)
    for label, pin in now.pins.items():
        if run.inputs.pins.get(label, pin) != pin:
            raise KdhpcError(f"Changed since this run was started or queued: {label}. Run or submit it again.")
