"""What an arm keeps of its roll-outs: numbers for the metrics, a few transcripts, and the rows left out."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kdhpc.files import new_file
from kdhpc.model.ranks import Ranks
from kdhpc.progress import say
from kdhpc.tasks.on_policy.episode import Episode
from kdhpc.tasks.on_policy.prompts import LeftOut
from kdhpc.tasks.on_policy.tools.outcomes import FAILURES
from kdhpc.tasks.on_policy.world import World
from kdhpc.training.metrics import read_lines

LEFT_OUT, TRANSCRIPTS = "left_out.jsonl", "transcripts"
KEPT_TRANSCRIPTS, PROMPT_TOKENS = 4, 2000
OPEN, CLOSE = "⟦", "⟧"  # around what was sampled


class Journal:
    def __init__(self, folder: Path, world: World, ranks: Ranks) -> None:
        self._folder, self._world, self._ranks = folder, world, ranks
        self._left_out = {line["row"]: line for line in read_lines(folder / LEFT_OUT)} if ranks.is_first else {}

    def note(
        self, name: str, episodes: Sequence[Episode], left_out: Sequence[LeftOut], seconds: float
    ) -> dict[str, float]:
        """The metrics of all ranks' episodes. All call it together."""
        own: Counter[str] = Counter()
        for episode in episodes:
            own.update(episode.tally())
        everyone = self._ranks.gather((own, left_out, seconds))
        total = sum((tally for tally, _, _ in everyone), Counter[str]())
        unused = {one.row: one for _, found, _ in everyone for one in found}
        if self._ranks.is_first:
            self._write_transcripts(name, episodes)
            self._list(unused)
        count = max(1, total["episodes"])
        metrics: dict[str, float] = {"episodes": total["episodes"], "left_out": len(unused)}
        metrics |= {share: total[share] / count for share in ("turns", "truncated")}
        metrics |= {kind: total[kind] for kind in ("calls", *FAILURES)}
        if total["judged"]:
            metrics |= {"success": total["success"] / total["judged"], "failed_checks": total["failed_checks"]}
        return metrics | {"sampled_tokens_per_second": total["sampled_tokens"] / max(took for _, _, took in everyone)}

    def _write_transcripts(self, name: str, episodes: Sequence[Episode]) -> None:
        shown = episodes[:: max(1, len(episodes) // KEPT_TRANSCRIPTS)][:KEPT_TRANSCRIPTS]
        with new_file(self._folder / TRANSCRIPTS / f"{name}.txt", durable=False) as temporary:
            texts = [_as_text(episode.transcript(self._world.tokenizer, PROMPT_TOKENS)) for episode in shown]
            temporary.write_text("\n".join(texts), encoding="utf-8", errors="replace")

    def _list(self, unused: dict[int, LeftOut]) -> None:
        if new := [one for row, one in unused.items() if row not in self._left_out]:
            if not self._left_out:
                say(f"Left out {new[0].source}: {new[0].reason}. The arm's {LEFT_OUT} lists all such rows.")
            self._left_out |= {one.row: one._asdict() for one in new}
            with new_file(self._folder / LEFT_OUT, durable=False) as temporary:
                temporary.write_text("".join(json.dumps(line) + "\n" for line in self._left_out.values()))


def _as_text(transcript: dict[str, Any]) -> str:
    body = "".join(f"{OPEN}{text}{CLOSE}" if sampled else text for text, sampled in transcript["spans"])
    return f"=== {transcript['title']}\n{body}\n"
