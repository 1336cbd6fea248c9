"""The sections on how well the arms did."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kdhpc.data.corpus import Corpus
from kdhpc.reporting.facts import ArmFacts
from kdhpc.reporting.numbers import figure
from kdhpc.reporting.parts import Block, Lines, Section, Table, Text, Transcript
from kdhpc.spec.report import metric_of

Means = Mapping[str, Mapping[str, float | None]]  # by the report's row, then by metric

KL_NOTES = {
    "exact": "KL is exact: it is taken over the whole vocabulary.",
    "lower bound": "KL is a lower bound: it comes from sparse targets, with all other tokens as one more outcome. "
    "The setting cache.last_hidden makes it exact.",
    "over the stored entries": "KL is over the stored entries alone, as the imported cache has no mass for the other "
    "tokens. It is neither the true KL nor a bound on it.",
}
KINDS = {"prose": "prose", "tool_calls": "tool calls"}
UNCHARTED = ("step", "count", "tokens", "episodes")
HEALTH = {  # their titles and units; they come after the losses
    "lr": ("Learning rate", 1),
    "grad_norm": ("Gradient norm", 1),
    "tokens_per_second": ("Tokens a second", 1),
    "peak_memory": ("Peak memory of a rank, GiB", 2**30),
}
PALEST = 0.02  # the mark of a token with no KL, which still sets it apart from the context


def columns_of(means: Means) -> list[str]:
    """The whole metrics, without their parts."""
    return list(dict.fromkeys(name for row in means.values() for name in row if "/" not in name))


def held_out(means: Means, kl: str | None) -> Section:
    columns = columns_of(means)
    rows = [[name, *map(row.get, columns)] for name, row in means.items() if row.keys() & columns]
    blocks: list[Block] = [Table(["arm", *columns], rows)]
    blocks += [Text(KL_NOTES[kl])] if kl else []
    blocks.append(Text(" ".join(f"{name}: {meaning}" for name in columns if (meaning := metric_of(name).meaning))))
    return Section("Held-out results", blocks if columns else [])


def by_kind(means: Means) -> Section:
    parts = {
        part: f"{name}, {words}"
        for name in columns_of(means)
        for kind, words in KINDS.items()
        for part in [f"{name}/{kind}"]
        if any(part in row for row in means.values())
    }
    blocks: list[Block] = []
    if any(part.endswith("/tool_calls") for part in parts):
        rows = [[name, *map(row.get, parts)] for name, row in means.items() if parts.keys() & row.keys()]
        blocks.append(Table(["arm", *parts.values()], rows))
    elif parts:
        blocks.append(Text("The held-out answers are all prose: they make no tool call."))
    return Section("Tool calls and prose", blocks)


def _charts(logs: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """For each logged number, each arm's points."""
    charts: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for arm, lines in logs.items():
        for line in lines:
            for name, value in line.items():
                if name not in UNCHARTED and isinstance(value, int | float):
                    unit = HEALTH[name][1] if name in HEALTH else 1
                    charts.setdefault(name, {}).setdefault(arm, []).append((line["step"], value / unit))
    # Where each arm's loss is its one term, the terms' own charts would only repeat it.
    losses = charts.get("loss", {})
    return {
        name: series
        for name, series in charts.items()
        if name == "loss" or any(points != losses.get(arm) for arm, points in series.items())
    }


def curves(arms: Mapping[str, ArmFacts]) -> Section:
    training = _charts({name: arm.steps for name, arm in arms.items()})
    evaluation = _charts({name: arm.evaluations for name, arm in arms.items()})
    blocks: list[Block] = []
    constant = []
    for name in (name for name in dict.fromkeys([*training, *evaluation]) if name not in HEALTH):
        both = {
            when: charts[name] for when, charts in (("Training", training), ("Held-out", evaluation)) if name in charts
        }
        values = [value for series in both.values() for points in series.values() for _, value in points]
        if name != "loss" and len(set(values)) == 1:
            constant.append(f"{name} {values[0]:g}")
        else:
            blocks += [Lines(f"{when} {name.replace('_', ' ')}", "step", "", series) for when, series in both.items()]
    blocks += [Lines(title, "step", "", training[name]) for name, (title, _) in HEALTH.items() if name in training]
    blocks += [Text(f"The same at every step: {', '.join(constant)}.")] if constant else []
    if blocks and len({str(arm.settings["loss"]) for arm in arms.values()}) > 1:
        blocks.insert(0, Text("Each arm has its own loss, so compare the shapes of these curves, not their heights."))
    return Section("Curves", blocks)


def furthest_turns(arm: str, turns: Sequence[Mapping[str, Any]], corpus: Path, tokenizer: Path) -> Section:
    """`turns` are the scorer's: the end of a context, the tokens that follow, and the KL at each of those."""
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    decoder = Tokenizer.from_file(str(tokenizer)) if tokenizer.exists() else None

    def pieces(tokens: Sequence[int]) -> list[str]:
        """A character that takes several tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return [(stream.step(decoder, token) or "") if decoder else f"{token} " for token in tokens]

    largest = max((value for turn in turns for value in turn["kl"]), default=0)
    legend = (
        f"The held-out turns where {arm} is furthest from the teacher, each after the end of its context, in grey. "
        f"The deeper the colour, the larger a token's KL, up to {figure(largest)}."
    )
    blocks: list[Block] = [Text(legend)]
    for turn in turns:
        record, texts = Corpus(corpus).record(turn["row"]), pieces([*turn["context"], *turn["tokens"]])
        spans, pending = [("".join(texts[: len(turn["context"])]), 0.0)], 0.0
        for text, value in zip(texts[len(turn["context"]) :], turn["kl"], strict=True):
            pending = max(pending, value)
            if text:
                spans.append((text, max(PALEST, (pending / (largest or 1)) ** 0.5)))
                pending = 0.0
        title = f"{record.get('source') or record.get('id')}: mean KL {figure(turn['mean_kl'])}"
        blocks.append(Transcript(title, spans))
    return Section("Furthest from the teacher", blocks if turns else [])
