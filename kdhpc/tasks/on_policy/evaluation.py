"""Roll-outs on held-out prompts: success, valid calls, and the KL to the teacher on a model's own samples."""

from typing import TYPE_CHECKING, Any

from pydantic import Field

from kdhpc.errors import did_you_mean
from kdhpc.evaluations.evaluation import Evaluation, Model, Scores
from kdhpc.reporting.blocks import Block, Section, Table, Text, Transcript
from kdhpc.spec.arm import TEACHER, UNTRAINED, Needs
from kdhpc.spec.job import Job, Metric
from kdhpc.training.arm import ArmSetup

if TYPE_CHECKING:
    from kdhpc.model.mesh import Mesh

EPISODES = {
    "success": "success",
    "own_kl": "KL on own samples",
    "rollout/turns": "turns",
    "rollout/calls": "calls",
    "rollout/sampled_tokens": "sampled tokens",
    "rollout/truncated": "truncated",
    "rollout/failed_checks": "failed checks",
}
CALLS = {
    "valid_calls": "valid",
    "rollout/malformed_calls": "malformed",
    "rollout/unknown_tools": "unknown tool",
    "rollout/bad_arguments": "bad arguments",
    "rollout/tool_errors": "tool raised",
    "rollout/tool_timeouts": "timed out",
}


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
        if (self.rollouts or self.like) and not (like and "on_policy" in like.sections):
            raise ValueError("evaluate: roll-outs take their tools from an on-policy arm, which 'like' must name.")
        rows = [*job.arms, UNTRAINED, TEACHER]
        if unknown := [row for row in self.rollouts or () if row not in rows]:
            raise ValueError(f"evaluate.rollouts: no arm '{unknown[0]}'. {did_you_mean(unknown[0], rows)}")

    def arm(self, job: Job) -> str:
        return self.like or next((name for name, arm in job.arms.items() if "on_policy" in arm.sections), "")

    def needs(self, job: Job) -> Needs:
        return job.arms[self.arm(job)].needs

    def rows(self, candidates: list[str]) -> list[str]:
        return candidates if self.rollouts is None else self.rollouts

    def key(self, setup: ArmSetup, reads: list[Any]) -> Any:
        return [reads, setup.arm.settings.keyed(), self.keyed("rollouts", "like")]

    def run(self, model: Model, mesh: "Mesh") -> Scores:
        from kdhpc.tasks.on_policy.scorer import score

        return score(model, mesh, self.prompts, self.samples, self.temperature)

    def sections(self, scores: dict[str, Scores], best: Model | None) -> list[Section]:
        return [_section(scores)]


def _section(scores: dict[str, Scores]) -> Section:
    means = {row: found.means() for row, found in scores.items()}
    blocks: list[Block] = []
    for text, columns in (
        ("Means over each model's own episodes on held-out prompts. KL is from the model to the teacher.", EPISODES),
        ("Shares of the calls. A valid one names a tool on offer, with arguments that fit its signature.", CALLS),
    ):
        if shown := [name for name in columns if any(name in found for found in means.values())]:
            rows = [[row, *(found.get(name) for name in shown)] for row, found in means.items()]
            blocks += [Text(text), Table(["model", *(columns[name] for name in shown)], rows)]
    for row, found in scores.items():
        if left_out := found.extras.get("left_out"):
            source, reason = left_out[0]
            blocks.append(Text(f"{row}: {len(left_out):,} prompts were left out, such as {source}: {reason}."))
    for row, found in scores.items():
        for one in found.extras.get("transcripts", ()):
            blocks.append(Transcript(f"{row}: {one['title']}", [(text, sampled) for text, sampled in one["spans"]]))
    return Section("Roll-outs", blocks or [Text("No prompt is held out.")])
