"""What is known of a run, as plain data for the report's sections.

The sections on how well the arms did.

The sections on what the run cost, what it read and what made it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kdhpc.data.corpus import EVAL, TRAIN, Corpus
from kdhpc.progress import StageState
from kdhpc.reporting.blocks import Block, Cell, Lines, Section, Table, Text, Transcript, duration, figure
from kdhpc.spec.report import ReportSettings, metric_of


@dataclass(frozen=True)
class ArmFacts:
    family: str  # the name that its seeds share
    settings: Mapping[str, Any]
    steps: Sequence[Mapping[str, Any]]  # the lines of metrics.jsonl
    evaluations: Sequence[Mapping[str, Any]]  # and of eval.jsonl


@dataclass(frozen=True)
class StageFacts:
    name: str
    done: bool
    attempts: Sequence[StageState]  # by every array task
    made: Mapping[str, Any] | None  # the provenance of its output


@dataclass(frozen=True)
class RunFacts:
    title: str
    settings: ReportSettings
    arms: Mapping[str, ArmFacts]
    stages: Sequence[StageFacts]
    corpora: Mapping[str, Path]  # the finished ones, by whose they are
    origins: Mapping[str, Mapping[str, Any]]  # `model`, `revision` and `key`, by role

    @property
    def families(self) -> dict[str, str]:
        return {name: arm.family for name, arm in self.arms.items()}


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


EXPANDED = ("seeds", "sweep")  # these have become arms of their own


def gpu_hours(stage: StageFacts) -> float:
    return sum((attempt.updated - attempt.started) * attempt.gpus for attempt in stage.attempts) / 3600


def fallbacks(stages: Sequence[StageFacts]) -> dict[str, list[str]]:
    """By stage: the fast paths that any attempt or array task gave up, each with its cause."""
    found = {stage.name: [line for attempt in stage.attempts for line in attempt.fallbacks] for stage in stages}
    return {name: sorted(set(lines)) for name, lines in found.items() if lines}


def _state(stage: StageFacts) -> str:
    if stage.done or not stage.attempts:
        return "done" if stage.done else "not started"
    last = max(stage.attempts, key=lambda attempt: attempt.updated)
    if last.state == "failed":
        return f"failed: {last.error}"
    return f"unfinished, at {last.done:,.0f} of {last.total:,.0f} {last.unit}" if last.total else "unfinished"


def cost(stages: Sequence[StageFacts]) -> Section:
    rows: list[list[Cell]] = []
    for stage in stages:
        seconds = sum(attempt.updated - attempt.started for attempt in stage.attempts)
        gpus = max((attempt.gpus for attempt in stage.attempts), default=0)
        spent: list[Cell] = [len(stage.attempts), duration(seconds), gpus, gpu_hours(stage)]
        rows.append([stage.name, _state(stage), *(spent if stage.attempts else [None] * len(spent))])
    rows.append(["all", None, None, None, None, sum(map(gpu_hours, stages), 0.0)])
    note = (
        "Summed over array tasks and attempts, failed ones included. "
        "Work that was reused from earlier settings, such as the teacher's on fewer rows, is not counted."
    )
    return Section("GPU-hours", [Table(["stage", "state", "jobs", "time", "GPUs", "GPU-hours"], rows), Text(note)])


def _split_row(name: str, rows: np.ndarray) -> list[Cell]:
    tokens, targets = (int(rows[field].sum(dtype=np.int64)) for field in ("nodes", "targets"))
    lengths = [int(np.median(rows["longest"])), int(rows["longest"].max())] if len(rows) else [None, None]
    return [name, len(rows), tokens, targets, *lengths]


def corpus_statistics(corpora: Mapping[str, Path]) -> Section:
    blocks: list[Block] = []
    for owner, folder in corpora.items():
        corpus, prefix = Corpus(folder), f"{owner}: " if len(corpora) > 1 else ""
        splits = {f"{prefix}train": TRAIN, f"{prefix}eval": EVAL}
        rows = [_split_row(name, corpus.rows[corpus.rows["split"] == split]) for name, split in splits.items()]
        blocks.append(Table(["split", "conversations", "tokens", "supervised", "median length", "longest"], rows))
        if counts := corpus.manifest.get("statistics"):
            fates = {"read": counts["read"], "kept": counts["kept"], "cut at max_tokens": counts["cut"]}
            fates |= {f"dropped: {reason}": count for reason, count in counts["dropped"].items()}
            if trailing := counts.get("trailing"):
                fates["ending in messages that no supervised turn follows"] = trailing
            fates |= counts["notes"]
            blocks.append(Table([f"{prefix}rows of the data", "count"], list(fates.items())))
            blocks += map(Text, counts.get("passed_over", ()))
    return Section("Corpus", blocks)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def differences(arms: Mapping[str, ArmFacts]) -> Section:
    """A setting with several values within one arm, as its seed has, lists them."""
    values: dict[str, dict[str, dict[str, None]]] = {}
    families = list(dict.fromkeys(arm.family for arm in arms.values()))
    for arm in arms.values():
        for key, value in _flat({name: value for name, value in arm.settings.items() if name not in EXPANDED}):
            values.setdefault(key, {}).setdefault(arm.family, {})[value] = None
    table = {key: [", ".join(found.get(family, ())) for family in families] for key, found in sorted(values.items())}
    rows = [[key, *cells] for key, cells in table.items() if len(set(cells)) > 1]
    if not rows:
        return Section("How the arms differ", [Text("Their settings are the same.")] if families[1:] else [])
    return Section("How the arms differ", [Table(["setting", *families], rows)])


def origins(run: RunFacts) -> Section:
    models = [[role, *map(origin.get, ("model", "revision", "key"))] for role, origin in run.origins.items()]
    models = [[role, model, revision or key] for role, model, revision, key in models]
    software: dict[tuple[str, str], list[str]] = {}
    for stage in run.stages:
        if made := stage.made:
            versions = ", ".join(f"{name} {version}" for name, version in made["versions"].items())
            image = " ".join(filter(None, [made["image"], made["image_digest"]])) or "none"
            software.setdefault((versions, image), []).append(stage.name)
    blocks: list[Block] = [Table(["input", "name", "revision or digest"], models)]
    if software:
        blocks.append(Table(["stages", "versions", "image"], [[", ".join(s), *used] for used, s in software.items()]))
    return Section("What made the run", blocks)
