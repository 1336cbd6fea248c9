"""Roll-outs on held-out prompts: success, valid calls, and the KL to the teacher on a model's own samples.

Every model plays the same prompts with the same random streams, in the environment of one on-policy arm. That arm's
teacher is loaded once, and reads the episodes of all models. This module loads without torch.
"""

from collections import ChainMap, Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from kdhpc.errors import did_you_mean
from kdhpc.evaluations.evaluation import Evaluation, Model, Scores
from kdhpc.reporting.blocks import Block, Section, Table, Text, Transcript
from kdhpc.spec.arm import TEACHER, UNTRAINED, Needs
from kdhpc.spec.job import Job, Metric
from kdhpc.tasks.on_policy.settings import OnPolicySettings
from kdhpc.training.arm import ArmSetup

if TYPE_CHECKING:
    from kdhpc.generation.episode import Episode
    from kdhpc.model.mesh import Mesh
    from kdhpc.tasks.on_policy.teacher import LiveTeacher
    from kdhpc.training.estimate import Estimate, Machine, Workload

SHOWN_TRANSCRIPTS, PROMPT_TOKENS = 3, 60
# The report's two tables. Each metric has its heading, and its sum and count among an episode's `counts`.
EPISODES = {
    "success": ("success", "success", "checked"),
    "own_kl": ("KL on own samples", "kl", "compared_tokens"),
    "rollout/turns": ("turns", "turns", "episodes"),
    "rollout/calls": ("calls", "calls", "episodes"),
    "rollout/sampled_tokens": ("sampled tokens", "sampled_tokens", "episodes"),
    "rollout/truncated": ("truncated", "truncated", "episodes"),
    "rollout/failed_checks": ("failed checks", "failed_checks", "checked"),
}
CALLS = {
    "valid_calls": ("valid", "valid_calls", "calls"),
    "rollout/malformed_calls": ("malformed", "malformed_calls", "calls"),
    "rollout/unknown_tools": ("unknown tool", "unknown_tools", "calls"),
    "rollout/bad_arguments": ("bad arguments", "bad_arguments", "calls"),
    "rollout/tool_errors": ("tool raised", "tool_errors", "calls"),
    "rollout/tool_timeouts": ("timed out", "tool_timeouts", "calls"),
}
_teachers: dict[tuple[Path, str], "LiveTeacher"] = {}  # at most one, which serves all the models of an evaluation


class RollOuts(Evaluation):
    """Roll-outs on held-out prompts, in a job with an on-policy arm."""

    name = "on_policy"
    metrics = {
        "own_kl": Metric(False, "KL divergence from a model to the teacher, on the model's own samples."),
        "success": Metric(True, "The share of episodes that end with the right answer."),
        "valid_calls": Metric(True, "The share of tool calls that name a tool on offer, with arguments that fit it."),
    }

    rollouts: list[str] | None = None
    """Who acts on held-out prompts: arms, `untrained` and `teacher`. By default, all, if an arm is on-policy."""
    like: str | None = None
    """The on-policy arm whose tools, limits, data and teacher the roll-outs use. By default, the first."""
    prompts: int = Field(512, gt=0)
    """The most held-out prompts."""
    samples: int = Field(1, gt=0)
    """Episodes for each prompt."""
    temperature: float | None = Field(None, ge=0)
    """For sampling. By default, that arm's."""

    def check_job(self, job: Job) -> None:
        like = job.arms.get(self.arm(job))
        if (self.rollouts or self.like) and not (like and isinstance(like.settings, OnPolicySettings)):
            raise ValueError("evaluate: roll-outs take their tools from an on-policy arm, which 'like' must name.")
        rows = [*job.arms, UNTRAINED, TEACHER]
        if unknown := [row for row in self.rollouts or () if row not in rows]:
            raise ValueError(f"evaluate.rollouts: no arm '{unknown[0]}'. {did_you_mean(unknown[0], rows)}")

    def arm(self, job: Job) -> str:
        on_policy = (name for name, arm in job.arms.items() if isinstance(arm.settings, OnPolicySettings))
        return self.like or next(on_policy, "")

    def needs(self, job: Job) -> Needs:
        return job.arms[self.arm(job)].needs

    def accepts(self, model: Model) -> bool:
        return model.is_language_model

    def rows(self, candidates: list[str]) -> list[str]:
        return candidates if self.rollouts is None else self.rollouts

    def estimate(self, workload: "Workload", machine: "Machine") -> "Estimate":
        settings = workload.arm.settings
        assert isinstance(settings, OnPolicySettings)
        workload = replace(workload, new_tokens=settings.sampled_tokens, samples=self.samples, most_scored=self.prompts)
        return super().estimate(workload, machine)

    def key(self, setup: ArmSetup, reads: list[Any]) -> Any:
        return [reads, setup.arm.settings.keyed(), self.keyed("rollouts", "like")]

    def run(self, model: Model, mesh: "Mesh") -> Scores:
        import torch

        from kdhpc.data.corpus import Corpus
        from kdhpc.data.template import ChatTemplate
        from kdhpc.generation.environment import Environment
        from kdhpc.generation.episode import evenly_spaced
        from kdhpc.generation.sampler import roll_out
        from kdhpc.model.self_check import load_verified
        from kdhpc.model.sizes import model_sizes

        arm, corpus, teacher = model.setup.arm, Corpus(model.setup.corpus), _teacher_of(model.setup, mesh)
        settings = arm.settings
        assert isinstance(settings, OnPolicySettings) and arm.teacher and arm.data
        sizes = model_sizes(model.folder, model.settings.config)
        max_tokens = min(filter(None, (arm.data.max_tokens, sizes.context, teacher.sizes.context)))
        temperature = settings.temperature if self.temperature is None else self.temperature
        template = ChatTemplate.of_corpus(corpus, arm.teacher.trust_remote_code)
        with Environment(settings, settings.section, template, max_tokens) as environment:
            prompts = environment.prompts(corpus, settings.start == "first")
            rows = evenly_spaced(prompts.held_out, self.prompts)
            if not rows:
                return Scores()
            episodes, left_out = prompts.episodes(rows, self.samples, "evaluate", mesh)
            play = partial(roll_out, environment=environment, episodes=episodes, temperature=temperature)
            if model.row == TEACHER:
                memory, kls = teacher.load_beside(0).room, []
                teacher.model.run(partial(play, memory=memory))
            else:
                dtype = getattr(torch, model.dtype)
                memory = teacher.load_beside(sizes.parameters * dtype.itemsize).room
                student = load_verified(model.folder, model.settings, dtype, mesh)
                play(student, memory=memory)
                kls = teacher.reverse_kl(student, [episode.tree() for episode in episodes])

        totals: dict[int, Counter[str]] = {row: Counter() for row in rows}  # also those left out, so models line up
        for counts in mesh.gather(_counts(episodes, kls)):
            for row, own in counts:
                totals[row].update(own)
        firsts = {one.prompt.row: one for one in reversed(episodes) if one.prompt.row in rows[:SHOWN_TRANSCRIPTS]}
        transcripts = {row: one.transcript(template.tokenizer, PROMPT_TOKENS) for row, one in firsts.items()}
        shown = ChainMap(*mesh.gather(transcripts))
        unused = {one.row: [one.source, one.reason] for some in mesh.gather(left_out) for one in some}
        scores = Scores(extras={"transcripts": [shown[row] for row in sorted(shown)], "left_out": [*unused.values()]})
        for row, total in totals.items():
            group, metrics = str(corpus.record(row)["group"]), (EPISODES | CALLS).items()
            scores.add(group, {name: (total[above], total[below]) for name, (_, above, below) in metrics})
        return scores

    def sections(self, scores: dict[str, Scores], best: Model | None) -> list[Section]:
        return [_section(scores)]


def _teacher_of(setup: ArmSetup, mesh: "Mesh") -> "LiveTeacher":
    from kdhpc.tasks.on_policy.teacher import LiveTeacher

    assert setup.teacher_folder and setup.arm.teacher
    key = setup.teacher_folder, setup.arm.teacher.model_dump_json()
    if key not in _teachers:
        _teachers.clear()
        _teachers[key] = LiveTeacher(setup.teacher_folder, setup.arm.teacher, mesh)
    return _teachers[key]


def _counts(episodes: list["Episode"], kls: list[float]) -> list[tuple[int, dict[str, float]]]:
    """Each episode's row and counts. The teacher's own episodes have no `kls`."""
    counts = [(episode.prompt.row, dict[str, float](episode.counts())) for episode in episodes]
    for (_, own), kl in zip(counts, kls, strict=False):
        own.update(kl=kl, compared_tokens=own["sampled_tokens"])
    return counts


def _section(scores: dict[str, Scores]) -> Section:
    means = {row: found.means() for row, found in scores.items()}
    blocks: list[Block] = []
    for text, columns in (
        ("Means over each model's own episodes on held-out prompts. KL is from the model to the teacher.", EPISODES),
        ("Shares of the calls. A valid one names a tool on offer, with arguments that fit its signature.", CALLS),
    ):
        if shown := [name for name in columns if any(name in found for found in means.values())]:
            rows = [[row, *(found.get(name) for name in shown)] for row, found in means.items()]
            blocks += [Text(text), Table(["model", *(columns[name][0] for name in shown)], rows)]
    for row, found in scores.items():
        if left_out := found.extras.get("left_out"):
            source, reason = left_out[0]
            blocks.append(Text(f"{row}: {len(left_out):,} prompts were left out, such as {source}: {reason}."))
    for row, found in scores.items():
        for one in found.extras.get("transcripts", ()):
            blocks.append(Transcript(f"{row}: {one['title']}", [(text, sampled) for text, sampled in one["spans"]]))
    return Section("Roll-outs", blocks or [Text("No prompt is held out.")])
