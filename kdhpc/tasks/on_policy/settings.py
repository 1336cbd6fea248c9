"""An arm's `on_policy` section."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from kdhpc.errors import did_you_mean
from kdhpc.spec.arm import Arm, Needs, TaskSettings

if TYPE_CHECKING:
    from kdhpc.training.estimate import Estimate, Machine, Workload

BUILT_IN_TOOLS = ("calculator", "convert_unit", "time_zone", "weather", "exchange_rate", "translate")


class OnPolicySettings(TaskSettings):
    """The student acts, and the teacher corrects the states that it reaches. `{}` turns it on with its defaults, and
    the default loss is `reverse_kl`."""

    section = "on_policy"
    task = "kdhpc.tasks.on_policy.task:OnPolicyTask"
    takes = ("student", "train", "teacher", "data")
    default_loss = {"reverse_kl": 1}

    tools: list[str] = []
    """Built-in tools by name; your own functions, and at most one class with state, as `module:name`."""
    start: Literal["last", "first"] = "last"
    """Which of a conversation's answers the student gives. Tools with state always start at the first."""
    samples: int = Field(1, gt=0)
    """Episodes for each prompt of a batch."""
    temperature: float = Field(1, ge=0)
    """For sampling; 0 takes the likeliest token."""
    max_turns: int = Field(3, gt=0)
    """The student's turns in one episode."""
    max_new_tokens: int = Field(256, gt=0)
    """Tokens in one turn."""
    fraction: float = Field(1, gt=0, le=1)
    """The share of steps on the student's own samples; the others are on the recorded answers."""
    expected: str | None = None
    """A column of `data.keep` with the right answer, by which an episode counts as a success."""
    check: str | None = None
    """Your own test of success, as `module:function`. It takes the row's kept columns and the final answer."""
    secrets: list[str] = []
    """Environment variables with secrets that the tools and the check may read. They get no other secret."""
    tool_seconds: float = Field(30, gt=0, le=86400)
    """The time limit of one call."""
    tool_characters: int = Field(4000, gt=0)
    """A longer result is cut."""
    tool_workers: int = Field(32, gt=0, le=256)
    """How many calls one rank runs at a time."""
    eval_prompts: int = Field(64, gt=0)
    """The most held-out prompts in an evaluation during training."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for tool in self.tools:
            if ":" not in tool and tool not in BUILT_IN_TOOLS:
                offer = did_you_mean(tool, BUILT_IN_TOOLS)
                raise ValueError(f"no built-in tool '{tool}'. {offer} Name your own as module:function.")
        if not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in self.secrets):
            raise ValueError("'secrets' takes the names of environment variables, such as SEARCH_API_KEY, not values.")
        if self.expected and self.check:
            raise ValueError("'expected' and 'check' both say what a success is. Remove one of the two.")
        return self

    @property
    def plugins(self) -> list[str]:
        return [tool for tool in self.tools if ":" in tool] + ([self.check] if self.check else [])

    def needs(self, arm: Arm) -> Needs:
        new_tokens = self.max_turns * self.max_new_tokens
        return Needs(new_tokens=new_tokens, tools=tuple(self.plugins), secrets=tuple(self.secrets))

    def evaluations(self) -> list[str]:
        return ["kdhpc.evaluations.held_out:HeldOutLosses", "kdhpc.tasks.on_policy.evaluation:RollOuts"]

    def check_arm(self, arm: Arm) -> None:
        if any(term.kind == "hidden" for term in arm.loss.values()):
            raise ValueError("an on-policy arm cannot have the loss 'hidden'.")
        if arm.data and self.expected not in (None, *arm.data.keep):
            raise ValueError(f"on_policy.expected: add the column '{self.expected}' to data.keep.")

    def estimate(self, workload: "Workload", machine: "Machine") -> "Estimate":
        """As if every step sampled, and every turn reached its limit."""
        from kdhpc.training.estimate import estimate_training

        new_tokens = self.max_new_tokens * (self.max_turns if self.tools else 1)
        return estimate_training(replace(workload, new_tokens=new_tokens, samples=self.samples), machine)

    def for_rehearsal(self, teacher_layer: Callable[[int], int]) -> dict[str, Any]:
        return {"max_new_tokens": min(16, self.max_new_tokens)}
