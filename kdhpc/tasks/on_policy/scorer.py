"""Roll-outs on held-out prompts: success, valid calls, and the KL to the teacher on a model's own samples."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kdhpc.data.corpus import Corpus
from kdhpc.data.template import ChatTemplate
from kdhpc.evaluations.evaluation import Model, Scores
from kdhpc.generation.environment import Environment
from kdhpc.generation.episode import Episode, evenly_spaced
from kdhpc.generation.sampler import roll_out
from kdhpc.generation.tools import FAILURES
from kdhpc.model.memory import release_memory, total_bytes
from kdhpc.model.mesh import Mesh
from kdhpc.model.packed import PackedModel
from kdhpc.model.self_check import load_verified
from kdhpc.model.sizes import model_sizes
from kdhpc.model.teacher import Teacher
from kdhpc.spec.arm import TEACHER
from kdhpc.spec.sections import TeacherSettings
from kdhpc.tasks.on_policy.teaching import pack_of, teach, teacher_within
from kdhpc.training.budget import EVALUATION_PACK, share_with_teacher
from kdhpc.training.losses import Chunk, divergence, measure_targets

SHOWN_TRANSCRIPTS, PROMPT_TOKENS = 3, 60
# Each metric's sum and count, in an episode's tally.
METRICS = {
    "success": ("success", "checked"),
    "valid_calls": ("valid_calls", "calls"),
    "own_kl": ("kl", "compared_tokens"),
    **{f"rollout/{name}": (name, "episodes") for name in ("turns", "calls", "sampled_tokens", "truncated")},
    **{f"rollout/{name}": (name, "calls") for name in FAILURES},
    "rollout/failed_checks": ("failed_checks", "checked"),
}
_teachers: dict[tuple[Path, str], Teacher] = {}  # at most one, which serves all the models of an evaluation


def score(model: Model, mesh: Mesh, most_prompts: int, samples: int, temperature: float | None) -> Scores:
    release_memory()  # the model of the scoring before
    setup = model.setup
    arm, corpus, is_teacher = setup.arm, Corpus(setup.corpus), model.row == TEACHER
    assert arm.on_policy and arm.teacher and arm.data and setup.teacher_folder
    sizes = model_sizes(model.folder, model.settings.config)
    teacher_sizes = model_sizes(setup.teacher_folder, arm.teacher.config)
    dtype = getattr(torch, model.dtype)
    max_tokens = min(filter(None, (arm.data.max_tokens, sizes.context, teacher_sizes.context)))
    temperature = arm.on_policy.temperature if temperature is None else temperature

    template = ChatTemplate.of_corpus(corpus, arm.teacher.trust_remote_code)
    with Environment(arm.on_policy, "on_policy", template, max_tokens) as environment:
        prompts = environment.prompts(corpus, arm.on_policy.start == "first")
        rows = evenly_spaced(prompts.held_out, most_prompts)
        if not rows:
            return Scores()
        episodes, left_out = prompts.episodes(rows, samples, "evaluate", mesh)
        held = 0 if is_teacher else sizes.parameters * dtype.itemsize
        teacher, room = _teacher_beside(held, setup.teacher_folder, arm.teacher, mesh)
        act = partial(roll_out, environment=environment, episodes=episodes, temperature=temperature, memory=room)
        if is_teacher:
            teacher.run(act)
            compared: list[dict[str, float]] = [{} for _ in episodes]
        else:
            student = load_verified(model.folder, model.settings, dtype, mesh)
            act(student)
            compared = _compare(student, teacher, episodes, mesh)

    first = {episode.prompt.row: episode for episode in reversed(episodes)}
    shown = {
        row: first[row].transcript(environment.tokenizer, PROMPT_TOKENS)
        for row in rows[:SHOWN_TRANSCRIPTS]
        if row in first
    }
    tallies = [
        (episode.prompt.row, {**episode.counts(), **more}) for episode, more in zip(episodes, compared, strict=True)
    ]
    return _scores(corpus, rows, mesh.gather((tallies, shown, left_out)))


def _teacher_beside(held: int, folder: Path, settings: TeacherSettings, mesh: Mesh) -> tuple[Teacher, int]:
    """The teacher, beside a model of `held` bytes, and the room that the two leave."""
    key, memory = (folder, settings.model_dump_json()), min(mesh.gather(total_bytes(mesh.device)))
    if key in _teachers and _teachers[key].lockstep:  # DeepSpeed would not let go of its weights
        settings = settings.model_copy(update={"sharding": _teachers[key].sharding})
    sizes = model_sizes(folder, settings.config)
    shares = share_with_teacher(settings, sizes, held, mesh.size, memory, mesh.device.type == "cuda")
    if key not in _teachers or _teachers[key].sharding != shares.teacher.sharding:
        _teachers.clear()
        release_memory()
        _teachers[key] = teacher_within(shares, folder, settings, mesh)
    return _teachers[key], shares.room


def _compare(student: PackedModel, teacher: Teacher, episodes: Sequence[Episode], mesh: Mesh) -> list[dict[str, float]]:
    taught, found = teach(teacher, [episode.tree() for episode in episodes], mesh), {}
    for group in student.split([one.tree for one in taught], EVALUATION_PACK) if taught else ():
        pack, targets = pack_of([taught[index] for index in group], student)
        of_states = partial(measure_targets, _reverse_kl, targets.to(mesh.device), teacher.head())
        values = student.with_head(student(pack).last, of_states)
        for index, own in zip(group, values.cpu().split(pack.target_counts), strict=True):
            found[index] = {"kl": own.double().sum().item(), "compared_tokens": len(own)}
    return [found[index] for index in range(len(taught))]


def _reverse_kl(chunk: Chunk) -> torch.Tensor:
    return divergence("reverse_kl", *chunk.outcomes(1.0, exact=True))


def _scores(corpus: Corpus, rows: list[int], of_ranks: list[Any]) -> Scores:
    """One example for each prompt, also if it was left out, so that all models line up."""
    totals: dict[int, Counter[str]] = {row: Counter() for row in rows}
    transcripts: dict[int, Any] = {}
    left_out: dict[int, list[str]] = {}
    for tallies, shown, unused in of_ranks:
        for row, counts in tallies:
            totals[row].update(counts)
        transcripts = shown | transcripts
        left_out |= {one.row: [one.source, one.reason] for one in unused}
    shown = [transcripts[row] for row in sorted(transcripts)]
    scores = Scores(extras={"transcripts": shown, "left_out": list(left_out.values())})
    for row, total in totals.items():
        metrics = {name: (float(total[above]), float(total[below])) for name, (above, below) in METRICS.items()}
        scores.add(str(corpus.record(row)["group"]), metrics)
    return scores
