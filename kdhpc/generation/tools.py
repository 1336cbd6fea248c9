"""What can come of a call. The names are also those of the metrics.

Typed functions and classes as tools: their schemas, and the checking of arguments against them.

The environment of tool processes: the rank's own, without the secrets that the job does not name.

The process that imports an arm's tools and forks a worker for each use of them.

A thread could not be stopped, and one that spins would starve the sampler of the interpreter. A worker ends itself at
its time limit, and none outlives the rank for long.
"""

import asyncio
import contextlib
import faulthandler
import inspect
import json
import os
import random
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn, get_type_hints

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from kdhpc.errors import KdhpcError
from kdhpc.plugins import load_plugin, plugin_source
from kdhpc.stopping import watch_for_stop

DONE = "done"
MALFORMED, UNKNOWN_TOOL, BAD_ARGUMENTS = INVALID = ("malformed_calls", "unknown_tools", "bad_arguments")
ERROR, TIME_OUT = "tool_errors", "tool_timeouts"
FAILURES = (*INVALID, ERROR, TIME_OUT)


class Reply(NamedTuple):
    outcome: str
    value: Any  # a call's text, or the reason for a failure


BUILT_IN_MODULE = "kdhpc.generation.built_in_tools"
LIFECYCLE = ("reset", "close", "success")  # a class's other public methods are its tools
SECTION = re.compile(r"^(Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
ARGUMENT = re.compile(r"^([ \t]+)(\w+)(?: \(.*?\))?:(.*(?:\n\1[ \t]+\S.*)*)", re.MULTILINE)


class BadArguments(Exception):
    pass


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


class Tool:
    def __init__(self, name: str, function: Callable[..., Any], is_method: bool) -> None:
        self.name, self.function, self.is_method = name, function, is_method
        summary, *sections = SECTION.split(inspect.getdoc(function) or "")
        listed = sections[1] if sections and sections[0].startswith("Arg") else ""
        described = {name: " ".join(text.split()) for _, name, text in ARGUMENT.findall(listed)}
        hints = get_type_hints(function, include_extras=True)
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        fields: dict[str, Any] = {}
        for parameter in parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"'{parameter}' cannot be passed by name")
            if parameter.name not in hints:
                raise TypeError(f"its parameter '{parameter.name}' has no type")
            default = ... if parameter.default is parameter.empty else parameter.default
            told: dict[str, Any] = {"description": described[parameter.name]} if parameter.name in described else {}
            # By alias, so that a parameter may have the name of one of pydantic's own attributes.
            fields[f"p_{parameter.name}"] = hints[parameter.name], pydantic.Field(default, alias=parameter.name, **told)
        self._arguments = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        shape = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
        description = " ".join(summary.split())
        self.schema = {"type": "function", "function": {"name": name, "description": description, "parameters": shape}}

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return {name.removeprefix("p_"): value for name, value in self._arguments.model_validate(arguments)}
        except pydantic.ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            raise BadArguments(f"bad arguments for {self.name}: {'; '.join(faults)}") from None


class Definitions:
    """All that an arm names: its tools by name, the class that holds an episode's state, and its own check."""

    def __init__(self, references: Sequence[str], check: str | None) -> None:
        self.tools: dict[str, Tool] = {}
        self.state: Any = None
        self.check = load_plugin(check) if check else None
        for reference in references:
            found = load_plugin(reference if ":" in reference else f"{BUILT_IN_MODULE}:{reference}")
            if inspect.isclass(found):
                self._add_class(reference, found)
            else:
                self._add(reference, reference.rpartition(":")[2], found, False)

    def _add_class(self, reference: str, state: type) -> None:
        if self.state is not None:
            raise KdhpcError(f"on_policy.tools: '{reference}' is a second class, and an episode has one state.")
        if not callable(getattr(state, "reset", None)):
            raise KdhpcError(f"on_policy.tools: the class '{reference}' needs a method reset(self, row).")
        self.state = state
        for name, method in inspect.getmembers(state, inspect.isfunction):
            if not name.startswith("_") and name not in LIFECYCLE:
                is_static = isinstance(inspect.getattr_static(state, name), staticmethod)
                self._add(f"{reference}.{name}", name, method, not is_static)

    def _add(self, reference: str, name: str, function: Any, is_method: bool) -> None:
        if name in self.tools:
            raise KdhpcError(f"on_policy.tools: two tools are named '{name}'.")
        try:
            self.tools[name] = Tool(name, function, is_method)
        except (TypeError, NameError, ValueError, pydantic.PydanticUserError) as error:
            raise KdhpcError(f"on_policy.tools: '{reference}' has no schema: {str(error).splitlines()[0]}") from None


SECRET_NAME = re.compile(
    r"""
    SECRET | PASSW(OR)?D | PASSPHRASE | CREDENTIAL | WEBHOOK | COOKIE | CONNECTION_?STRING | _PWD$
    | (TOKEN|KEYS?|(?<!BY)(?<!COM)PASS) (_|\d|$)
    | (^|_) (PW|PAT|JWT|DSN|SAS|CREDS|O?AUTH|AUTHORIZATION|BEARER|KRB5CCNAME) (_|$)
    """,
    re.IGNORECASE | re.VERBOSE,
)
SECRET_VALUE = re.compile(
    r"""
    ://[^/\s@:]*:[^\s@/]+@ | https?://[^/\s@]+@                       # a URL with a password or a token
    | (?i: (key|token|secret|password|pwd|sig) ["']? (= | ["']:) )    # a connection string, a query or JSON
    | PRIVATE\ KEY----- | \bBearer\ \S
    | (?<![\w/-]) (hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|ASIA|AIza|eyJ) [\w-]{16}
    | ^ (?=\D*\d) (?=\d*[A-Za-z]) [A-Za-z0-9+]{32,} =* $               # a key without a prefix
    """,
    re.VERBOSE,
)
SHORTEST_SECRET = 12  # characters; a shorter value may be part of other text by chance


def without_secrets(environment: Mapping[str, str], named: Collection[str]) -> dict[str, str]:
    if unset := [name for name in named if name not in environment]:
        raise KdhpcError(
            f"on_policy.secrets: {unset[0]} is not set. Export it in the shell that runs or submits the job."
        )
    secret = {name for name, value in environment.items() if SECRET_NAME.search(name) or SECRET_VALUE.search(value)}
    values = _recognisable(environment, secret).keys() - _recognisable(environment, named).keys()
    return {
        name: value
        for name, value in environment.items()
        if name in named or not (name in secret or any(other in value for other in values))
    }


def _recognisable(environment: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Names by value. A path to a secret is no secret itself, and other text may begin with it."""
    values = {environment[name]: name for name in names}
    return {value: name for value, name in values.items() if len(value) >= SHORTEST_SECRET and value[0] != "/"}


def redacted(text: str, secrets: Iterable[str]) -> str:
    """An error from a service often quotes its key, and would carry it into transcripts, the report and the log."""
    for value, name in _recognisable(os.environ, secrets).items():
        text = text.replace(value, f"[{name}]")
    return text


def hints_on_withheld(plugins: Iterable[str], withheld: Collection[str]) -> list[str]:
    """A tool that lacks its key would fail in every call, and only the student would read why."""
    hints = []
    for source in dict.fromkeys(map(plugin_source, plugins)):
        code = source.read_bytes()
        if names := sorted(name for name in withheld if re.search(rb"\b%b\b" % re.escape(os.fsencode(name)), code)):
            hints.append(
                f"{source.name} mentions {', '.join(names)}, which tools get only if on_policy.secrets names it."
            )
    return hints


GRACE_SECONDS = 1.0  # from a time-out's exception to the end of a worker that does not heed it
CLOSING_SECONDS = 3.0  # for workers to close their states, once the rank has gone
SWEEP_SECONDS, IMPORT_SECONDS = 0.1, 600


class TimeIsUp(BaseException):
    """Not an Exception, so that a tool's own `except Exception` lets it through."""


def _time_is_up(*_: object) -> NoReturn:
    raise TimeIsUp


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True)  # works while C code holds the interpreter
    signal.signal(signal.SIGALRM, _time_is_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """Its public methods but `serve` are the requests. An episode's state lives here from `reset` to `close`."""

    def __init__(self, definitions: Definitions, seconds: float, characters: int, secrets: list[str]) -> None:
        self._definitions, self._seconds, self._characters = definitions, seconds, characters
        self._secrets = secrets
        self._state: Any = None
        self._loop = asyncio.Runner()

    def serve(self, connection: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            seed = connection.recv()
            random.seed(seed)  # so that a resumed run reads the same results
            if "numpy" in sys.modules:
                sys.modules["numpy"].random.seed(seed % 2**32)
            while True:
                reply = self._reply(*connection.recv())
                sys.stdout.flush()
                connection.send(reply)
        self._reply("close")

    def reset(self, row: dict[str, Any]) -> None:
        self._state = self._definitions.state()
        self._awaited(self._state.reset(row))

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        tool = self._definitions.tools[name]
        result = self._awaited(tool.function(*[self._state] * tool.is_method, **tool.checked(arguments)))
        return self._cut(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))

    def judge(self, row: dict[str, Any], answer: str) -> float:
        check = self._definitions.check
        verdict = float(self._awaited(check(row, answer) if check else self._state.success(answer)))
        if not 0 <= verdict <= 1:
            raise ValueError(f"a success is true, false or a number from 0 to 1, not {verdict}")
        return verdict

    def close(self) -> None:
        state, self._state = self._state, None
        if hasattr(state, "close"):
            self._awaited(state.close())

    def _reply(self, request: str, *arguments: Any) -> Reply:
        try:
            with _time_limit(self._seconds):
                return Reply(DONE, getattr(self, request)(*arguments))
        except TimeIsUp:
            return Reply(TIME_OUT, f"no result within {self._seconds:g} s")
        except BadArguments as error:
            return Reply(BAD_ARGUMENTS, self._cut(str(error)))
        except BaseException as error:  # also a tool's sys.exit()
            if request != "call":  # a call's error is the student's to read; these are the user's
                print(redacted(traceback.format_exc(), self._secrets), end="", file=sys.stderr)
            return Reply(ERROR, self._cut(f"{type(error).__name__}: {error}"))

    def _awaited(self, value: Any) -> Any:
        return self._loop.run(value) if inspect.iscoroutine(value) else value

    def _cut(self, text: str) -> str:
        text = redacted(text, self._secrets)
        extra = len(text) - self._characters
        return f"{text[: self._characters]} [{extra:,} more characters]" if extra > 0 else text


def serve(descriptor: int) -> None:
    """Reads the settings from the rank, says what the tools are, and then forks a worker for each socket it gets."""
    watch_for_stop()  # the rank finishes its step after a stop signal, and needs its tools for that
    os.set_inheritable(descriptor, False)
    rank = Connection(descriptor)
    references, check, secrets, seconds, characters = rank.recv()
    faulthandler.dump_traceback_later(IMPORT_SECONDS, exit=True)
    try:
        definitions = Definitions(references, check)
    except KdhpcError as error:
        return rank.send(Reply(ERROR, str(error)))
    except Exception as error:
        print(redacted(traceback.format_exc(), secrets), end="", file=sys.stderr)
        return rank.send(Reply(ERROR, redacted(f"Importing the tools raised {type(error).__name__}: {error}", secrets)))
    faulthandler.cancel_dump_traceback_later()
    tools = definitions.tools.values()
    schemas, methods = [tool.schema for tool in tools], {tool.name for tool in tools if tool.is_method}
    sys.stdout.flush()
    rank.send(Reply(DONE, (schemas, methods, definitions.state is not None, hasattr(definitions.state, "success"))))
    _fork_workers(socket.socket(fileno=descriptor), Worker(definitions, seconds, characters, secrets))


def _fork_workers(requests: socket.socket, worker: Worker) -> NoReturn:
    """Each leads a process group, so that what its tool has started ends with it."""
    running: set[int] = set()

    def sweep(kill: bool = False) -> None:
        for pid in [pid for pid in running if kill or os.waitpid(pid, os.WNOHANG)[0]]:
            running.remove(pid)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    while True:
        sweep()
        if not wait([requests], SWEEP_SECONDS if running else None):
            continue
        if not (received := socket.recv_fds(requests, 1, 1)[1]):
            break
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                requests.close()
                os.set_inheritable(received[0], False)
                worker.serve(Connection(received[0]))
            finally:
                os._exit(0)
        running.add(pid)
        os.close(received[0])
    deadline = time.monotonic() + CLOSING_SECONDS
    while running and time.monotonic() < deadline:
        time.sleep(0.01)
        sweep()
    sweep(kill=True)
    os._exit(0)  # without waiting for threads that the tools' modules started
