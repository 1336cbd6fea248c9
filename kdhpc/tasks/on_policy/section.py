"""The report's section on roll-outs. Importable without torch."""

from kdhpc.evaluations.evaluation import Scores
from kdhpc.reporting.blocks import Block, Section, Table, Text, Transcript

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


def section(scores: dict[str, Scores]) -> Section:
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
