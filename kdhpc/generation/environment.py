"""Whether a final answer says what a row expects.

An arm's tools as a rank sees them: requests to workers, each of which ends within its time limit.

What answers an episode: it ends turns, runs their calls, appends the results, and judges the whole.
"""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from decimal import Decimal
from multiprocessing.connection import Connection
from typing import Any, Self

from kdhpc.data.corpus import Corpus
from kdhpc.data.rows import BadRow
from kdhpc.data.template import ChatTemplate
from kdhpc.errors import KdhpcError
from kdhpc.generation.calls import END_OF_REASONING, Call, CallFormat
from kdhpc.generation.episode import ANSWERED, CALLED, MAX_NEW_TOKENS, MAX_TOKENS, MAX_TURNS, Episode, Prompt, Prompts
from kdhpc.generation.tools import (
    DONE,
    ERROR,
    MALFORMED,
    TIME_OUT,
    UNKNOWN_TOOL,
    Reply,
    hints_on_withheld,
    without_secrets,
)
from kdhpc.progress import log
from kdhpc.spec.on_policy import OnPolicySettings

# A minus sign right after a digit is a subtraction or a range.
NUMBER = re.compile(r"(?:(?<![\d)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
FINAL_MARK = "####"  # in GSM8K, what follows it is the answer


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("$", "").replace("\u2212", "-").split())


def is_right(answer: str, expected: Any) -> bool:
    """A number must be the answer's last, and other text must stand in it as whole words. A list gives choices."""
    if isinstance(expected, list):
        return any(is_right(answer, choice) for choice in expected)
    written = f"{Decimal(repr(expected)):f}" if isinstance(expected, float) else str(expected)
    wanted, said = _plain(written.rpartition(FINAL_MARK)[2]), _plain(answer)
    if NUMBER.fullmatch(wanted):
        last = NUMBER.findall(said)[-1:]
        return [Decimal(number.replace(",", "")) for number in last] == [Decimal(wanted.replace(",", ""))]
    return bool(wanted and re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", said))


START = "import sys; sys.path[:] = sys.argv[2:]; from {0}.tools import serve; serve(int(sys.argv[1]))"
PATIENCE_SECONDS = 30  # beyond the time limit, for a worker that has neither answered nor ended


class Toolbox:
    def __init__(self, settings: OnPolicySettings) -> None:
        self._seconds, self._lock = settings.tool_seconds, threading.Lock()
        environment = without_secrets(os.environ, settings.secrets)
        self.hints = hints_on_withheld(settings.plugins, os.environ.keys() - environment.keys())
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", START.format(__package__), str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment | {"PYTHONHASHSEED": "0"},  # sets keep their order in a resumed run
                start_new_session=True,
            )
        with Connection(os.dup(self._socket.fileno())) as connection:
            limits = settings.tool_seconds, settings.tool_characters
            connection.send((settings.tools, settings.check, settings.secrets, *limits))
            try:
                outcome, value = connection.recv()
            except (EOFError, OSError):
                outcome, value = ERROR, "The process that imports the tools ended. The log may say why."
        if outcome != DONE:
            self.close()
            raise KdhpcError(" ".join([value, *self.hints]))
        schemas, methods, has_state, state_judges = value
        self.schemas: list[dict[str, Any]] = schemas
        self.methods: set[str] = methods  # the tools that use an episode's state
        self.has_state: bool = has_state
        self.state_judges: bool = state_judges

    def session(self, seed: int) -> "Session":
        ours, theirs = socket.socketpair()
        with ours, theirs, self._lock:
            try:
                socket.send_fds(self._socket, [b"w"], [theirs.fileno()])
            except OSError:
                raise KdhpcError("The process that runs the tools has ended. The log may say why.") from None
            return Session(Connection(ours.detach()), seed, self._seconds)

    def close(self) -> None:
        self._socket.close()
        try:
            self._server.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self._server.kill()


class Session:
    """One worker, used by one thread at a time."""

    def __init__(self, connection: Connection, seed: int, seconds: float) -> None:
        self._connection, self._seconds = connection, seconds
        connection.send(seed)

    def ask(self, *request: Any) -> Reply:
        began = time.monotonic()
        try:
            self._connection.send(request)
            if self._connection.poll(self._seconds + PATIENCE_SECONDS):
                return self._connection.recv()
        except (EOFError, OSError):
            pass
        self.close()
        if time.monotonic() - began >= self._seconds:
            return Reply(TIME_OUT, f"no result within {self._seconds:g} s")
        return Reply(ERROR, "the tool's process has ended")

    def close(self) -> None:
        self._connection.close()


UNNAMED = "unknown"  # for a template that writes a result's tool, where the call named none that exists


def _offered(episode: Episode) -> list[str]:
    return [schema["function"]["name"] for schema in episode.prompt.schemas]


def _done(replies: list[Reply]) -> Future[list[Reply]]:
    future: Future[list[Reply]] = Future()
    future.set_result(replies)
    return future


class Environment:
    """Calls start as soon as their turn has ended, and run while the other episodes are still sampling."""

    def __init__(self, settings: OnPolicySettings, corpus: Corpus, max_tokens: int, trust_remote_code: bool) -> None:
        template = ChatTemplate.of_corpus(corpus, trust_remote_code)
        self.settings, self.max_tokens, self.tokenizer = settings, max_tokens, template.tokenizer
        self.vocabulary: int = corpus.manifest["vocabulary_size"]
        self._stops, self._format = set(corpus.manifest["stop_tokens"]), CallFormat(template)
        if settings.tools:
            self._format.require()
        self._toolbox = toolbox = Toolbox(settings)
        if toolbox.state_judges and (settings.expected or settings.check):
            self._toolbox.close()
            raise KdhpcError(
                "on_policy: the tools' class has a method `success`. Remove it, or `expected` and `check`."
            )
        self.prompts = Prompts(
            corpus, template, toolbox.schemas, toolbox.has_state or settings.start == "first", max_tokens
        )
        self._implemented = {schema["function"]["name"] for schema in toolbox.schemas}
        self._threads = ThreadPoolExecutor(settings.tool_workers)
        self._states: dict[Episode, Session | Reply] = {}  # a worker with the episode's state, or why there is none
        self._running: dict[Episode, tuple[list[Call], list[tuple[list[int], Future[list[Reply]]]]]] = {}
        self._closing: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._toolbox.close()

    def require_working(self) -> None:
        """Finds at the start what would otherwise spoil every episode."""
        self.prompts.require_most_usable()
        for hint in self._toolbox.hints:
            log(hint)
        prompts = map(self.prompts.prompt, map(int, self.prompts.train))
        prompt = next(found for found in prompts if isinstance(found, Prompt))
        episode = Episode(prompt, 0)
        if self._implemented and (missing := [name for name in _offered(episode) if name not in self._implemented]):
            log(f"{prompt.source} offers tools that on_policy.tools lacks, so their calls fail: {', '.join(missing)}.")
        if self._toolbox.has_state:
            if isinstance(state := self._state(episode), Reply):
                raise KdhpcError(f"on_policy.tools: reset() failed for {prompt.source}: {state.value}")
            self._close(episode)

    def append(self, episode: Episode, token: int) -> bool:
        """Appends a sampled token. False if that ends the turn, and `answer` comes next."""
        episode.append(token)
        if token in self._stops:
            self._end_turn(episode)
        elif len(episode) >= self.max_tokens:
            episode.ending = MAX_TOKENS
        elif len(episode) - episode.turn_start >= self.settings.max_new_tokens:
            episode.ending = MAX_NEW_TOKENS
        else:
            return True
        return False

    def answer(self, episode: Episode) -> bool:
        """Waits for the results of the turn that has ended, and appends them. False if the episode is over."""
        calls, groups = self._running.pop(episode, ([], []))
        found = {
            index: reply for indices, future in groups for index, reply in zip(indices, future.result(), strict=True)
        }
        replies = [found[index] for index in range(len(calls))]
        episode.calls.update(reply.outcome for reply in replies)
        if not episode.ending:
            names = [call.name if call.name in _offered(episode) else UNNAMED for call in calls]
            texts = [value if outcome == DONE else f"Error: {value}" for outcome, value in replies]
            try:
                tokens = self._format.results(names, texts, episode.prompt.template_args)
            except BadRow as error:  # a result that the template or the tokenizer cannot write
                tokens = self._format.results(names, [f"Error: {error}"] * len(names), episode.prompt.template_args)
            if len(episode) + len(tokens) < self.max_tokens:
                episode.read(tokens)
                return True
            episode.ending = MAX_TOKENS
        said = self.tokenizer.decode(episode.tokens[episode.turn_start :], skip_special_tokens=True)
        final = said.rpartition(END_OF_REASONING)[2].strip() if episode.ending == ANSWERED else ""
        self._closing.append(self._threads.submit(self._finish, episode, final))
        return False

    def settle(self) -> None:
        """Waits until all episodes that are over have been judged and closed."""
        while self._closing:
            self._closing.pop().result()

    def _end_turn(self, episode: Episode) -> None:
        calls = []
        if episode.prompt.schemas and self._format.is_known:
            calls = self._format.read(
                self.tokenizer.decode(episode.tokens[episode.turn_start :]), episode.prompt.schemas
            )
        if not calls:
            episode.ending = ANSWERED
        elif not self.settings.tools:
            episode.ending = CALLED
        elif episode.turns >= self.settings.max_turns:
            episode.ending = MAX_TURNS  # the calls still run: they may change the state that is judged
        groups, in_order = [], []
        for index, call in enumerate(calls):
            if settled := self._without_running(episode, call):
                groups.append(([index], _done([settled])))
            elif call.name in self._toolbox.methods:
                in_order.append(index)
            else:
                seed = hash((episode.seed, len(episode), index))
                groups.append(([index], self._threads.submit(self._alone, seed, "call", call.name, call.arguments)))
        if in_order:
            groups.append((in_order, self._threads.submit(self._on_state, episode, [calls[at] for at in in_order])))
        self._running[episode] = calls, groups

    def _without_running(self, episode: Episode, call: Call) -> Reply | None:
        if call.fault:
            return Reply(MALFORMED, call.fault)
        usable = [name for name in _offered(episode) if name in self._implemented or not self.settings.tools]
        if call.name not in usable:
            return Reply(UNKNOWN_TOOL, f"no tool {json.dumps(call.name[:100])}. Tools: {', '.join(usable) or 'none'}")
        return None if self.settings.tools else Reply(DONE, "")

    # The rest runs in threads, each on an episode that nothing else touches meanwhile.

    def _alone(self, seed: int, *request: Any) -> list[Reply]:
        session = self._toolbox.session(seed)
        try:
            return [session.ask(*request)]
        finally:
            session.close()

    def _state(self, episode: Episode) -> Session | Reply:
        if episode not in self._states:
            session = self._toolbox.session(episode.seed)
            reply = session.ask("reset", episode.prompt.columns)
            if reply.outcome != DONE:
                session.close()
            self._states[episode] = session if reply.outcome == DONE else Reply(ERROR, reply.value)
        return self._states[episode]

    def _ask_state(self, episode: Episode, *request: Any) -> Reply:
        state = self._state(episode)
        return state if isinstance(state, Reply) else state.ask(*request)

    def _on_state(self, episode: Episode, calls: list[Call]) -> list[Reply]:
        return [self._ask_state(episode, "call", call.name, call.arguments) for call in calls]

    def _finish(self, episode: Episode, answer: str) -> None:
        columns, verdict = episode.prompt.columns, None
        if self._toolbox.state_judges:
            verdict = self._ask_state(episode, "judge", columns, answer)
        elif self.settings.check:
            [verdict] = self._alone(episode.seed, "judge", columns, answer)
        elif self.settings.expected and (expected := columns.get(self.settings.expected)) is not None:
            verdict = Reply(DONE, float(is_right(answer, expected)))
        if verdict is not None:
            episode.check_failed = verdict.outcome != DONE
            episode.success = 0.0 if episode.check_failed else verdict.value
        if self._toolbox.has_state:
            self._close(episode)

    def _close(self, episode: Episode) -> None:
        self._ask_state(episode, "close")
        if isinstance(state := self._states.pop(episode), Session):
            state.close()
