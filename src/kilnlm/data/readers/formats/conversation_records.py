"""Conversations, in the usual schemas: OpenAI's `messages`, ShareGPT's, Alpaca's, and prompt with completion."""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import orjson

from kilnlm.data.readers.formats.text_io import is_valid
from kilnlm.data.readers.records import Conversation, Location, Skipped
from kilnlm.tokenizers.chat_template import Message

MAX_MESSAGES = 1000  # finding the replies takes quadratic time
MESSAGE_LISTS = ("messages", "conversations", "conversation")
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*[\\"']+(role|from|content)[\\"']+\s*:""")
"""How a list of messages opens, in any quoting."""
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
_SYSTEM_FIELDS = ("system", "system_prompt")
_INPUT_FIELDS = ("input", "context")
_HISTORY = "history"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
_ROLE_KEYS = ("role", "from")
_TEXT_PARTS = ("text", "input_text", "output_text")

Columns = tuple[tuple[str, str], ...]
"""Each field that holds a part of the conversation, after the name of that part."""
BARE_LISTS: Columns = (("messages", "messages"),)


class _Unusable(Exception):
    def __init__(self, reason: str, detail: str = "", *, bad: bool = False) -> None:
        self.reason, self.detail, self.bad = reason, detail, bad


def find_columns(
    names: Collection[str], holds_messages: Callable[[str], bool], wanted: str | None
) -> Columns:
    """Empty where the fields make no conversation. `wanted` names a list of messages."""
    by_lower = {name.strip().lower(): name for name in names}
    lists = [wanted] if wanted else [by_lower[name] for name in MESSAGE_LISTS if name in by_lower]
    found = [{"messages": name} for name in lists if name in names and holds_messages(name)]
    found += [
        {prompt: by_lower[prompt], "reply": by_lower[reply]}
        for prompt, reply in _PAIRS
        if not wanted and prompt in by_lower and reply in by_lower
    ]
    if not found:
        return ()
    optional = {name: by_lower[name] for name in _optional_fields(found[0]) if name in by_lower}
    return tuple((found[0] | optional).items())


def _optional_fields(parts: Collection[str]) -> tuple[str, ...]:
    return (*_SYSTEM_FIELDS, *_INPUT_FIELDS, _HISTORY) if "instruction" in parts else _SYSTEM_FIELDS


def has_role_paths(name: str, nested_paths: Collection[str]) -> bool:
    return any(f"{name}.{key}" in nested_paths for key in _ROLE_KEYS)


def is_message_list(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, dict) and any(key in first for key in _ROLE_KEYS)


def to_conversation(
    row: Mapping[str, object], columns: Columns, location: Location
) -> Conversation | Skipped:
    parts = {part: row.get(name) for part, name in columns}
    # The records from which the columns were found may have lacked these.
    optional = _optional_fields(parts)
    parts |= {name.lower(): value for name, value in row.items() if name.lower() in optional}
    try:
        messages = _read_messages(parts)
        _check(messages)
    except _Unusable as problem:
        where = f"{location} ({problem.detail})" if problem.detail else str(location)
        size = sum(len(str(part)) for part in parts.values())
        return Skipped(problem.reason, where, problem.bad, size=size)
    return Conversation(messages, str(location))


def _read_messages(parts: dict[str, object]) -> list[Message]:
    prompt, reply = parts.get("instruction", parts.get("prompt")), parts.get("reply")
    if "messages" in parts:
        messages = _read_list(parts["messages"])
    elif _holds_messages(prompt) or is_message_list(reply):
        messages = _read_side(prompt, "user") + _read_side(reply, "assistant")
    else:
        messages = _read_history(parts.get(_HISTORY))
        messages.append(Message("user", _joined(prompt, *map(parts.get, _INPUT_FIELDS))))
        messages.append(Message("assistant", _read_content(reply)))
    system = _joined(*map(parts.get, _SYSTEM_FIELDS))
    if system and not (messages and messages[0].role == "system"):
        messages.insert(0, Message("system", system))
    return messages


def _joined(*values: object) -> str:
    return "\n\n".join(text for text in map(_read_content, values) if text.strip())


def _holds_messages(value: object) -> bool:
    if isinstance(value, str):
        return MESSAGES_AS_TEXT.match(value.lstrip()) is not None
    return is_message_list(value)


def _read_side(value: object, role: str) -> list[Message]:
    """TRL gives a prompt and its completion as lists of messages, and learns the completion alone."""
    if _holds_messages(value):
        return [message._replace(is_learnt=role == "assistant") for message in _read_list(value)]
    return [Message(role, _read_content(value))]


def _read_history(value: object) -> list[Message]:
    """LLaMA-Factory's earlier exchanges."""
    pairs = _parse_cell(value) if value else []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise _Unusable("a history that is no list of pairs", bad=True)
    roles = ("user", "assistant")
    return [
        Message(role, _read_content(text)) for pair in pairs for role, text in zip(roles, pair, strict=True)
    ]


def _read_list(value: object) -> list[Message]:
    value = _parse_cell(value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise _Unusable("no list of messages", bad=True)
    return list(map(_read_message, value))


def _parse_cell(value: object) -> object:
    """A table holds a list as JSON, or, where pandas wrote it, as Python's `repr`."""
    if not isinstance(value, str):
        return value
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(value)
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise _Unusable("messages that are not JSON", bad=True) from None


def _read_message(item: dict[str, object]) -> Message:
    name = item.get("role") or item.get("from")
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise _Unusable("unknown role", repr(name)[:40])
    if item.get("tool_calls") or item.get("function_call"):
        raise _Unusable("tool calls")
    content = item.get("value") if item.get("content") is None else item["content"]
    return Message(role, _read_content(content), is_learnt=item.get("weight") != 0)


def _read_content(value: object) -> str:
    if isinstance(value, list):
        if sum(isinstance(part, str) for part in value) > 1:  # they may be alternatives
            raise _Unusable("several texts in place of one")
        return "".join(map(_read_part, value))
    if isinstance(value, int | float) and not isinstance(value, bool):  # an answer such as 42
        return str(value) if value == value else ""  # pandas has NaN for a missing text
    if not isinstance(value, str | None):
        raise _Unusable("content that is not text", bad=True)
    if value and not is_valid(value):
        raise _Unusable("invalid Unicode", bad=True)
    return value or ""


def _read_part(part: object) -> str:
    kind = (part.get("type") or "text") if isinstance(part, dict) else "text"
    if kind not in _TEXT_PARTS:
        raise _Unusable("content other than text", repr(kind)[:40])
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise _Unusable("content that is not text", bad=True)
    return _read_content(text)


def _check(messages: list[Message]) -> None:
    replies = [message for message in messages if message.role == "assistant" and message.is_learnt]
    if not replies:
        raise _Unusable("no reply")
    if not all(reply.content.strip() for reply in replies):
        raise _Unusable("empty reply")
    if not all(message.content.strip() for message in messages if message.role == "user"):
        raise _Unusable("empty prompt")
    if len(messages) > MAX_MESSAGES:
        raise _Unusable(f"over {MAX_MESSAGES:,} messages")
