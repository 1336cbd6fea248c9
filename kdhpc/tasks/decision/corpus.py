"""Decisions as data: from a row to its question and gold answer, to a prompt, and to an entry of the corpus.

A row is flat, or nested as in `shared_yesno_data_v1`. Its tree in the corpus is what the teacher reads, and has targets
only if there is a rationale. Its record holds the question and the gold answer but no rationale, and each student
tokenises that for itself.

A prompt lists every option and stops in mid-sentence. Each answer slot's token completes it, so that Yes or No is a
language model's own next word there. Saved models depend on this wording: a change needs a new `FORMAT_VERSION`.
"""

import json
import math
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdhpc.data.corpus import Corpus
from kdhpc.data.filtering import Converted
from kdhpc.data.packing import PROSE, Tree, common_prefix, share_by_cost
from kdhpc.data.rows import BadRow, Dropped, Fields, as_name, decoded, shown
from kdhpc.data.tokenizer import Encoder, Escaper, load_tokenizer
from kdhpc.errors import KdhpcError
from kdhpc.files import key_of
from kdhpc.progress import log
from kdhpc.spec.sections import DataSettings

if TYPE_CHECKING:  # the processes that convert rows need no torch
    from kdhpc.model.mesh import Mesh

YES_NO, CHOICE, SCORE = "noul", "choice", "score"
TYPES = {YES_NO: YES_NO, "yes_no": YES_NO, CHOICE: CHOICE, SCORE: SCORE}
FALSE_TRUE = ["false", "true"]
TRUTH = {"false": 0, "no": 0, "true": 1, "yes": 1}
SUM_TOLERANCE = 0.0011  # thirds that are written as 0.333 pass
LETTERED = re.compile(r"\(?([A-Z])[).:]\s*(.*)", re.DOTALL)
ENDINGS = {
    YES_NO: "Answer Yes or No.\nAnswer",
    CHOICE: "Answer Yes or No: is the right option",
    SCORE: "Answer Yes or No: is the right level",
}
TOO_LONG = "longer than max_tokens"
RATIONALE_LEFT_OUT = "the rationale does not fit into max_tokens, so the teacher does not read the decision"


class Question(NamedTuple):
    """All that a student is shown, and the names of its answers."""

    type: str
    state: str
    text: str
    labels: list[str]
    options: list[str]  # what is shown for each label; a yes/no question may show nothing


class DecisionPrompt(NamedTuple):
    tokens: np.ndarray  # int32
    slots: np.ndarray  # int32: each option's letter, or a colon for the one slot of a yes/no question

    def length(self, think_slots: int = 0) -> int:
        """What counts against a limit. A masked model has two tokens for each answer slot, and one at the end."""
        return len(self.tokens) + think_slots + 2 * len(self.slots) + 1

    def tree(self, between: np.ndarray | None = None, label: int | None = None) -> Tree:
        """A branch for each answer slot, after the tokens `between`. A `label` after each slot makes it a target."""
        trunk = self.tokens if between is None else np.concatenate([self.tokens, between])
        branches = np.stack([self.slots] if label is None else [self.slots, np.full_like(self.slots, label)], 1)
        along = np.tile(np.arange(branches.shape[1]), len(branches))
        kinds = np.concatenate([np.zeros(len(trunk)), along * PROSE]).astype(np.uint8)
        depth = np.concatenate([np.arange(len(trunk)), len(trunk) + along]).astype(np.int32)
        return Tree(np.concatenate([trunk, branches.ravel()]).astype(np.int32), kinds, depth)

    @classmethod
    def of_labelled(cls, tokens: np.ndarray, slots: int) -> "DecisionPrompt":
        """From the tokens of a tree with labels."""
        return cls(tokens[: -2 * slots], tokens[-2 * slots :: 2])


class RowConverter:
    """Makes a corpus's entry of each row, for `prepare`."""

    def __init__(self, settings: DataSettings, tokenizer_folder: Path, trust_remote_code: bool) -> None:
        self.settings = settings
        self.tokenizer = load_tokenizer(tokenizer_folder, trust_remote_code)
        self.prompter = Prompter(self.tokenizer)

    def __call__(self, fields: Fields) -> Converted:
        question, rationale, name = read_question(fields), read_rationale(fields), read_id(fields)
        target = read_target(fields, question)
        # A question that is cut is another question, and a rationale that is cut has lost its conclusion.
        prompt = self.prompter(question, rationale, self.settings.max_tokens)
        if cut := bool(rationale) and prompt.length() > self.settings.max_tokens:
            prompt = self.prompter(question, most=self.settings.max_tokens)
        if prompt.length() > self.settings.max_tokens:
            raise Dropped(TOO_LONG)
        groups = [fields["group_id"], fields["case_id"], key_of(question.state, question.text)]
        return Converted(
            prompt.tree(label=self.prompter.yes if rationale and not cut else None),
            identity=key_of(question, target, rationale, is_nested(fields) and name),
            prompt=as_name(next(group for group in groups if group is not None)),
            record={"question": question, "target": target} | ({"id": name} if name else {}),
            notes=[RATIONALE_LEFT_OUT] if cut else [],
            cut=cut,
            other_prompts=groups[-1:],
        )

    def finish(self, statistics: dict[str, Any]) -> dict[str, Any]:
        decisions = statistics["train"] + statistics["eval"]
        with_rationale = decisions - statistics["prompt_only"]
        hint = "" if with_rationale else " If the data has rationales, name their column in `data.fields`."
        log(f"{with_rationale:,} of {decisions:,} decisions have a rationale for a teacher.{hint}")
        return {"task": "decision"}


class Example(NamedTuple):
    row: int | None  # None for an idle rank's stand-in
    type: str
    prompt: DecisionPrompt
    target: list[float]
    passes: int = 1


class Decisions(Corpus):
    """A corpus of decisions as students read it: in their own tokens, and never with a rationale."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if self.manifest.get("task") != "decision":
            raise KdhpcError(f"{folder} holds conversations. `task: decision` needs the cache of a decision job.")

    def in_split(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.rows["split"] == split)

    def share(self, rows: Sequence[int] | np.ndarray, mesh: "Mesh") -> list[int]:
        """This rank's part of `rows`. A record's size stands for its tokens, so that no rank reads another's."""
        shares = share_by_cost(self.rows["record_bytes"][rows].tolist(), mesh.data_parallel.size)
        return [int(rows[index]) for index in shares[mesh.data_parallel.rank]]

    def example(self, row: int, prompter: "Prompter", passes: int = 1) -> Example:
        record = self.record(row)
        question = Question(*record["question"])
        try:
            return Example(row, question.type, prompter(question), record["target"], passes)
        except BadRow as error:
            raise KdhpcError(f"{record['source']}: {error}.") from None


class Prompter:
    """Writes questions as prompts, in one tokenizer's tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._encoder = Encoder(tokenizer, "")
        self._as_text = Escaper(self._encoder.controls)
        framed = tokenizer("a", return_special_tokens_mask=True)
        ids, text = np.array(framed["input_ids"], np.int32), np.flatnonzero(np.equal(framed["special_tokens_mask"], 0))
        self._opening, self.closing = ids[: text[0]], ids[text[-1] + 1 :]
        no, yes = self._encode("Answer: No"), self._encode("Answer: Yes")
        if (parting := common_prefix(no, yes)) == min(len(no), len(yes)):
            raise KdhpcError(f"The tokenizer of {tokenizer.name_or_path} cannot tell Yes from No.")
        self.no, self.yes = int(no[parting]), int(yes[parting])
        self.filler = int(self._encode("a ...")[-1])
        self._colon = self._encode("Answer:")[-1:]

    def __call__(self, question: Question, rationale: str = "", most: int | None = None) -> DecisionPrompt:
        """Of a prompt that is longer than `most` tokens, only a part may be tokenised."""
        lines = [f"{question.state}\n"] if question.state else []
        lines.append(f"Question: {question.text}")
        if question.type == YES_NO:
            slots = self._colon
            lines += [f"{word}: {text}" for word, text in zip(("No", "Yes"), question.options, strict=True) if text]
        else:
            if len(question.options) > len(self._letters):
                raise BadRow(
                    f"the question has {len(question.options):,} options, and the tokenizer has single tokens for "
                    f"only {len(self._letters)} letters and pairs of letters to name them"
                )
            slots = np.array(list(self._letters)[: len(question.options)], np.int32)
            if question.type == SCORE:
                lines.append("Levels, lowest first:")
            lines += [f"{name}) {text}" for name, text in zip(self._letters.values(), question.options, strict=False)]
        if rationale:
            lines.append(f"Reasoning: {rationale}")
        lines.append(ENDINGS[question.type])
        return DecisionPrompt(np.concatenate([self._opening, self._encode("\n".join(lines), most)]), slots)

    def _encode(self, text: str, most: int | None = None) -> np.ndarray:
        return np.frombuffer(self._encoder.encode_prefix(self._as_text(text), most), np.int32)

    @cached_property
    def _letters(self) -> dict[int, str]:
        """By token: A to Z, and the pairs that are one token."""
        letters: dict[int, str] = {}
        before = len(self._encode("option"))
        for name in [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]:
            *leading, last = self._encode(f"option {name}")[before:].tolist()
            if last != self.tokenizer.unk_token_id and not self.tokenizer.decode(leading).strip():
                letters.setdefault(last, name)
        return letters


def read_question(fields: Fields) -> Question:
    state = _text(fields["state"])
    if is_nested(fields):
        _, asked = _only_question(fields)
        kind, criteria = _type(asked.get("type")), asked.get("criteria")
        question = Question(kind, state, _text(asked.get("instructions")), *_options(kind, criteria, "criteria"))
        if kind == SCORE:
            question = question._replace(labels=[str(level) for level in range(len(question.labels))])
    elif fields["question"] is None:
        raise BadRow(
            f"the row has nothing under {fields.names.get('question') or 'question or questions'}. Its columns are "
            f"{', '.join(fields.row) or 'none'}; `data.fields` gives other names"
        )
    else:
        options = decoded(fields["options"], "`options`")
        kind = _type(fields["type"] or (YES_NO if options is None else CHOICE))
        question = Question(kind, state, _text(fields["question"]), *_options(kind, options, "options"))
    if not question.text:
        raise BadRow("the question is empty")
    return question


def read_target(fields: Fields, question: Question) -> list[float]:
    """The gold probability of each label."""
    if not is_nested(fields):
        if (answer := fields["answer"]) is None:
            raise BadRow(
                f"the row has nothing under {fields.names.get('answer') or 'answer'}. Its columns are "
                f"{', '.join(fields.row)}; `data.fields` gives other names, such as {{answer: label}}"
            )
        if isinstance(answer, list | dict):
            return _distribution(answer, question)
        if question.type == YES_NO:
            yes = TRUTH.get(answer.strip().lower()) if isinstance(answer, str) else answer
            if not isinstance(yes, int | float) or not 0 <= yes <= 1:
                raise BadRow(f"a question without options needs yes, no or a probability, not {shown(answer)}")
            return [1.0 - yes, float(yes)]
        chosen = _chosen(answer, decoded(fields["options"], "`options`"), question)
        return [float(place == chosen) for place in range(len(question.labels))]

    name, golds = _only_question(fields)[0], decoded(fields["gold"], "`gold`")
    gold = golds.get(name) if isinstance(golds, dict) else None
    if not isinstance(gold, dict) or not isinstance(gold.get("probabilities"), dict):
        raise BadRow(f"`gold` has no probabilities for the question {shown(name)}")
    if gold.get("kind") not in ("hard", "known_distribution"):
        raise BadRow(f"the gold's kind must be hard or known_distribution, not {shown(gold.get('kind'))}")
    target = _distribution(gold["probabilities"], question)
    if gold["kind"] == "hard" and max(target) < 1:
        raise BadRow(f"the gold is hard, and its probabilities are spread: {shown(target)}")
    return target


def read_rationale(fields: Fields) -> str:
    rationale = fields["rationale"]
    return "\n".join(filter(None, map(_text, rationale))) if isinstance(rationale, list) else _text(rationale)


def read_id(fields: Fields) -> str | None:
    names = [fields["id"]] if fields["id"] is not None else [fields["case_id"], fields["view_id"]]
    return "/".join(as_name(name) for name in names if name is not None) or None


def is_nested(fields: Fields) -> bool:
    return fields["questions"] is not None and fields["question"] is None


def _only_question(fields: Fields) -> tuple[str, dict[str, Any]]:
    questions = decoded(fields["questions"], "`questions`")
    given = list(_present(questions).items()) if isinstance(questions, dict) else []
    if len(given) != 1 or not isinstance(given[0][1], dict):
        raise BadRow(f"`questions` must hold exactly one question, under its name, and is {shown(questions)}")
    return given[0]


def _present(values: dict[Any, Any]) -> dict[str, Any]:
    """Tables fill in nulls for the keys that only other rows have."""
    return {as_name(key): value for key, value in values.items() if value is not None}


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False, default=str)


def _type(name: Any) -> str:
    if not isinstance(name, str) or name not in TYPES:
        raise BadRow(
            f"the type must be noul (or yes_no), choice or score, not {shown(name)}. "
            "If the column means something else, set `data.fields: {type: null}`"
        )
    return TYPES[name]


def _options(kind: str, given: Any, column: str) -> tuple[list[str], list[str]]:
    """The labels, and what is shown for each."""
    if kind == YES_NO:
        meanings = {key.lower(): value for key, value in _present(given).items()} if isinstance(given, dict) else {}
        if given and not (isinstance(given, dict) and meanings.keys() <= {*FALSE_TRUE}):
            raise BadRow(f"a yes/no question's `{column}` can only describe true and false, and are {shown(given)}")
        return FALSE_TRUE, [_text(meanings.get(label)) for label in FALSE_TRUE]
    if not isinstance(given, list | dict) or len(given) < 2:
        raise BadRow(f"`{column}` must list two options or more, and is {shown(given)}")
    if isinstance(given, dict):
        labels, texts = list(map(as_name, given)), list(map(_text, given.values()))
        if labels == list(ascii_uppercase[: len(labels)]) and all(texts):
            return labels, texts
        return labels, [f"{label}: {text}" if text else label for label, text in zip(labels, texts, strict=True)]
    texts = list(map(_text, given))
    if not all(texts):
        raise BadRow(f"one of `{column}` is empty")
    lettered = [match for match in map(LETTERED.fullmatch, texts) if match]
    if len(lettered) == len(texts) and "".join(match[1] for match in lettered) == ascii_uppercase[: len(texts)]:
        return [match[1] for match in lettered], [match[2] for match in lettered]
    return texts if len(set(texts)) == len(texts) else [str(place) for place in range(len(texts))], texts


def _chosen(answer: Any, given: list[Any] | dict[Any, Any], question: Question) -> int:
    """The place of the option that `answer` is, as the row lists them; or else of the one that it points to."""
    count, name = len(question.labels), as_name(answer).strip()
    letter = ascii_uppercase.index(name) if name in list(ascii_uppercase[:count]) else None
    if isinstance(given, dict):
        listed = [label == name for label in question.labels]
    elif isinstance(answer, str):
        listed = [_text(option) == name for option in given]
    else:
        listed = [option == answer for option in given]
    if any(listed):
        if letter is not None and not listed[letter] and isinstance(given, list):
            raise BadRow(f"the answer {shown(answer)} is one option's letter and another's text. Give its number")
        return listed.index(True)
    if letter is not None:
        return letter
    if type(answer) in (int, float) and answer in range(count):
        return int(answer)
    raise BadRow(f"the answer {shown(answer)} is none of {shown(question.labels)}, nor a letter or a number from 0")


def _distribution(given: list[Any] | dict[str, Any], question: Question) -> list[float]:
    if isinstance(given, dict):
        named = _present(given)
        if unknown := [label for label in named if label not in question.labels]:
            raise BadRow(f"the target names {shown(unknown[0])}, and the options are {shown(question.labels)}")
        given = [named.get(label, 0) for label in question.labels]
    if len(given) != len(question.labels):
        raise BadRow(f"the target has {len(given)} probabilities for {len(question.labels)} options")
    if not all(type(value) in (int, float) and 0 <= value <= 1 for value in given):
        raise BadRow(f"the target's probabilities must be numbers from 0 to 1, and are {shown(given)}")
    if abs((total := math.fsum(given)) - 1) > SUM_TOLERANCE:
        raise BadRow(f"the target's probabilities sum to {total:g}, not to 1")
    return [value / total for value in given]
