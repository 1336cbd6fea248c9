"""An arm's `on_policy` section, and the job's `evaluate` section."""

from pydantic import Field

from kdhpc.spec.base import Settings


class OnPolicySettings(Settings):
    """The student acts, and the teacher corrects the states that it reaches."""

    fraction: float = Field(1, gt=0, le=1)
    """The share of steps on the student's own samples; the others are on the recorded answers."""

    @property
    def plugins(self) -> list[str]:
        return []


class EvaluateSettings(Settings):
    """What `evaluate` measures beside the cached targets."""

    rollouts: list[str] | None = None
    """Who acts on held-out prompts: arms, `untrained` and `teacher`. By default, all, if an arm is on-policy."""
    like: str | None = None
    """The on-policy arm whose tools, limits, data and teacher the roll-outs use. By default, the first."""
