"""Reads session logs, which have a line for each message: those of Claude Code, Codex and pi, and plain messages.

`with_logs_joined` runs as a file is read, and only gathers the lines of each conversation into one row. `log_row` runs
in a worker process. It follows the branch that the session ended on, and turns its lines into messages.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from kdhpc.data.messages import MASK_KEYS, ROLES
from kdhpc.data.readers import RawRow
from kdhpc.data.rows import (
    MAX_ROW_CHARACTERS,
    BadRow,
    Dropped,
    Message,
    Notes,
    Row,
    as_name,
    column,
    left_out,
    note_keys,
    without,
)

LOG = "session_log"  # the column that holds a conversation's lines
LINES_LOOKED_AT = 50
SYNTHETIC_MESSAGE = "a message that the agent's program wrote in the model's place is left out"
SESSIONS = ("session", "conversation", "conv", "thread", "chat", "dialogue", "dialog", "trajectory", "episode")
SESSION_KEYS = tuple(f"{name}{ending}" for name in SESSIONS for ending in ("Id", "_id"))
SPEAKERS = ("system", "user", "human", "assistant", "ai")  # as the `type` of a line that is a message
ROW_COLUMNS = {"messages", "conversations", "conversation", "instruction", "prompt", "question", "text", "input_ids"}
HEADERS = ("session_meta", "session")
BOOKKEEPING_LINES = (  # no model reads these
    *("summary", "system", "file-history-snapshot", "queue-operation", "progress", "last-prompt", "result"),
    *("ai-title", "custom-title", "permission-mode", "pr-link"),  # Claude Code
    *("event_msg", "turn_context"),  # Codex
    *("model_change", "thinking_level_change", "label", "custom"),  # pi
    *HEADERS,
)
BOOKKEEPING_KEYS = {
    *("message", "payload", "role", "cwd", "gitBranch", "userType", "entrypoint", "slug", "permissionMode", "todos"),
    *("isSidechain", "isMeta", "isCompactSummary", "isVisibleInTranscriptOnly", "isApiErrorMessage"),
    *("thinkingMetadata", "toolUseResult", "tool_use_result"),
}


def with_logs_joined(rows: Iterator[RawRow]) -> Iterator[RawRow]:
    """A file's rows as they are, or a row for each conversation if they are the lines of a log."""
    head: list[RawRow] = []
    for raw in rows:
        head.append(raw)
        line = raw.parse_or_empty()
        if _is_log_line(line):
            return _conversations(chain(head, rows))
        if not line.keys().isdisjoint(ROW_COLUMNS) or not line or len(head) == LINES_LOOKED_AT:
            break
    return chain(head, rows)


def _is_log_line(line: Row) -> bool:
    kind, role = line.get("type"), line.get("role") or line.get("from")
    has_role = isinstance(role, str) and role.lower() in ROLES
    if columns := line.keys() & ROW_COLUMNS:
        # Read as a plain text, what a user says would be trained on.
        return columns == {"text"} and (has_role or kind in ("user", "assistant"))
    if isinstance(line.get("message"), dict):
        return kind in ("user", "assistant", "message") or role in ("user", "assistant")
    if kind in ("response_item", "session_meta") or "leafUuid" in line or (kind and "sessionId" in line):
        return True
    has_content = not line.keys().isdisjoint(("content", "value", "parts", "data", "kwargs", "message"))
    return has_content and (has_role or kind in SPEAKERS or str(column(line, "id.-1")).endswith("Message"))


def _conversations(rows: Iterator[RawRow]) -> Iterator[RawRow]:
    """A conversation ends where the session changes, or where a summary takes the place of all that came before."""
    lines: list[Row] = []
    ids: set[str] = set()
    ended: set[str] = set()
    place, size, position, session = "", 0, 0.0, ""
    fault: BadRow | None = None
    for raw in rows:
        try:
            line = raw.parse()
        except BadRow as error:
            line, fault = {}, fault or BadRow(f"in line {raw.place.rpartition(':')[2]}, {error}")
        new = session if (named := _session([line])) is None else as_name(named)
        is_other = bool(session) and new != session and as_name(line.get("parentUuid")) not in ids
        if lines and (is_other or _starts_anew(line, lines[0])):
            yield RawRow(place, fault or {LOG: lines}, size, position)
            ended.add(session)
            lines, ids, place, size, fault = [], set(), "", 0, None
            if is_other and new in ended:
                fault = BadRow(f"the lines of the session {new[:80]} do not stand together. Sort the file by session")
        place, size, position, session = place or raw.place, size + raw.size, raw.position, new
        if size <= MAX_ROW_CHARACTERS:  # a larger row is refused
            lines.append(line)
            ids.add(as_name(line.get("uuid", "")))
    yield RawRow(place, fault or {LOG: lines}, size, position)


def _session(lines: list[Row]) -> Any:
    return next((line[key] for line in lines for key in SESSION_KEYS if line.get(key) is not None), None)


def _starts_anew(line: Row, first: Row) -> bool:
    repeats_system = line.get("role") == "system" and line == first and line.keys().isdisjoint(SESSION_KEYS)
    return repeats_system or line.get("subtype") == "compact_boundary" or line.get("type") in HEADERS


def log_row(row: Row, notes: Notes) -> Row:
    """A log's lines as a row of messages."""
    lines = row[LOG]
    if not isinstance(lines, list) or not all(isinstance(line, dict) for line in lines):
        raise BadRow(f"`{LOG}` must be a list of objects")
    messages: list[Message] = []
    responses: dict[str, Message] = {}
    for line in _last_branch(_main_thread(lines, notes), notes):
        message = _message(line, notes)
        if message is None:
            continue
        # Claude Code writes each part of a response on a line of its own, and results may come between them.
        id = message.get("id") if message.get("role") == "assistant" and "message" in line else None
        if isinstance(id, str) and isinstance(message.get("content"), list):
            if id in responses:
                responses[id]["content"] += message["content"]
                responses[id] |= without(message, "content")
                continue
            message = responses[id] = message | {"content": list(message["content"])}
        messages.append(message)
    if not messages:
        raise Dropped("the log holds no message")
    return {"id": _session(lines)} | without(row, LOG) | {"messages": messages}


def _message(line: Row, notes: Notes) -> Message | None:
    kind = line.get("type")
    if line.get("isApiErrorMessage") or column(line, "message.model") == "<synthetic>":
        notes.add(SYNTHETIC_MESSAGE)
        return None
    body = line.get("payload") if kind == "response_item" else line.get("message")
    if isinstance(body, dict):
        note_keys(notes, "a log line's key", line, line.keys() - BOOKKEEPING_KEYS - MASK_KEYS)
        if body.get("type") == "ghost_snapshot":  # Codex's record of the working tree
            return None
        masks = {key: line[key] for key in line.keys() & MASK_KEYS}
        return masks | body if kind == "response_item" else {"role": line.get("role") or kind} | masks | body
    if kind == "session_meta":
        instructions = column(line, "payload.base_instructions.text") or column(line, "payload.instructions")
        return {"role": "system", "content": instructions} if instructions else None
    if kind == "custom_message":
        return {"role": "user", "content": line.get("content")}
    if kind in BOOKKEEPING_LINES and (kind != "system" or "subtype" in line or "uuid" in line):
        return None
    text = line.get("text") if body is None else body
    if isinstance(text, str) and "content" not in line and (kind in SPEAKERS or "role" in line):
        return without(line, "text" if body is None else "message") | {"content": text}
    is_item = isinstance(kind, str) and (kind == "reasoning" or kind.endswith(("_call", "_output")))
    if is_item or "role" in line or "from" in line or kind in (*SPEAKERS, "tool", "chat", "constructor"):
        return line
    notes.add(left_out(f"a log line of the type `{str(kind)[:80]}`" if kind else "a log line without a message"))
    return None


def _main_thread(lines: list[Row], notes: Notes) -> list[Row]:
    """Without the lines of subagents, unless the log is a subagent's own."""
    main = [line for line in lines if not line.get("isSidechain") and not line.get("parent_tool_use_id")]
    if len(main) == len(lines) or not any("message" in line for line in main):
        return lines
    notes.add("the messages of subagents in a log are left out")
    return main


def _last_branch(lines: list[Row], notes: Notes) -> list[Row]:
    """A log keeps what the user has rewound. Each line names its parent, and the last message is on the live branch."""
    id_key, parent_key = ("id", "parentId") if any("parentId" in line for line in lines) else ("uuid", "parentUuid")
    unique: list[Row] = []
    places: dict[str, int] = {}
    parents: list[int] = []
    for line in lines:
        id, parent = line.get(id_key), line.get(parent_key)
        if isinstance(id, str) and id in places:  # a resumed session repeats lines
            continue
        parents.append(places.get(parent, len(unique) - 1) if isinstance(parent, str) else len(unique) - 1)
        if isinstance(id, str):
            places[id] = len(unique)
        unique.append(line)
    live: set[int] = set()
    place = max((place for place, line in enumerate(unique) if "message" in line), default=-1)
    while place >= 0:
        live.add(place)
        place = parents[place]
    # Parallel calls and their results branch too. They belong to a live response.
    responses = {str(column(unique[place], "message.id")) for place in live} - {"None"}
    calls: set[str] = set()
    kept = []
    for place, line in enumerate(unique):
        is_live = place in live or "message" not in line or str(column(line, "message.id")) in responses
        if is_live or not calls.isdisjoint(_part_values(line, "tool_use_id")):
            kept.append(line)
            calls.update(_part_values(line, "id"))
        else:
            notes.add("the messages on an abandoned branch of a log are left out")
    return kept


def _part_values(line: Row, key: str) -> list[Any]:
    parts = line["message"].get("content") if isinstance(line.get("message"), dict) else None
    return [str(part[key]) for part in parts if isinstance(part, dict) and key in part] if type(parts) is list else []
