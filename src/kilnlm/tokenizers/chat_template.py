"""A tokenizer's chat template: from a conversation to the ids that transformers' `apply_chat_template` gives.

There is one difference. A special token's string within a message stays text, so no message can open or close a turn.
"""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np
from numpy.typing import NDArray

from kilnlm.runtime.errors import UserError, first_line
from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer, stand_in_for

# Unicode reserves these for a program's internal use.
_ESCAPE = "\U0010ffff"
_PROBE = "\ufdd0"
_RESERVED = re.compile("[\U0010fffe\U0010ffff\ufdd0]")


class Message(NamedTuple):
    role: str
    content: str
    is_learnt: bool = True
    """Of a reply. OpenAI's format marks one that is only context by a `weight` of 0."""


class Rendered(NamedTuple):
    text: str
    replies: list[tuple[int, int]]
    """Where each reply starts in the text, and where the token that ends it stops."""


class TemplateRefusal(UserError):
    """The template raised an error for this conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """transformers' `{% generation %}`, which changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(source: str, today: datetime) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=today.strftime)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"The tokenizer's chat template has an error in line {error.lineno}: {first_line(error)}. Fix it in "
            "chat_template.jinja or tokenizer_config.json."
        ) from None


def has_chat_template(tokenizer: Tokenizer | None) -> bool:
    return isinstance(tokenizer, JsonTokenizer) and "default" in tokenizer.chat_templates


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, today: datetime | None = None) -> None:
        """Some templates write `today` into the system prompt."""
        assert isinstance(tokenizer, JsonTokenizer)
        self._tokenizer = tokenizer
        self._template = _compile(tokenizer.chat_templates["default"], today or datetime.now())
        self._variables = tokenizer.tokens_by_role()
        self._special_ids = {token: token_id for token_id, token in tokenizer.special_tokens.items()}
        longest_first = sorted(
            (token for token in self._special_ids if len(token) > 1), key=len, reverse=True
        )
        self._special_token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.end_ids = self._find_end_ids()
        """The special tokens that end a reply."""
        self._end_token = re.compile("|".join(map(stand_in_for, self.end_ids)) or "(?!)")

    def text(self, messages: Sequence[Message], *, prompt: bool) -> str:
        """With `prompt`, it goes on to where the next reply begins."""
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            return self._template.render(
                messages=turns, add_generation_prompt=prompt, tools=None, documents=None, **self._variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(
                f"The chat template refuses the conversation: {first_line(error)}"
            ) from None

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        text = self._text_with_stand_ins(self._escaped(messages), prompt=True)
        return self._tokenizer.encode_with_stand_ins([text])[0].ids

    def render(self, messages: Sequence[Message]) -> Rendered:
        """For training."""
        messages = self._escaped(messages)
        text = self._text_with_stand_ins(messages, prompt=False)
        replies = []
        for index, message in enumerate(messages):
            if message.role == "assistant" and message.is_learnt:
                start = self._find_reply(messages, index, text)
                end = self._end_token.search(text, start)
                if end is None:
                    raise TemplateRefusal("The chat template leaves a reply out, or does not end it")
                replies.append((start, end.end()))
        return Rendered(text, replies)

    def encode(self, conversations: Sequence[Rendered]) -> list[tuple[NDArray[np.int64], NDArray[np.bool_]]]:
        """For each, its ids, and which of them belong to a reply."""
        encodings = self._tokenizer.encode_with_stand_ins([one.text for one in conversations])
        encoded = []
        for conversation, encoding in zip(conversations, encodings, strict=True):
            starts, stops = np.array(encoding.offsets).T
            in_reply = np.zeros(len(starts), bool)
            for start, stop in conversation.replies:
                in_reply |= (stops > start) & (starts < stop)
            encoded.append((np.array(encoding.ids, np.int64), in_reply))
        return encoded

    def first_user_message(self, conversation_ids: Sequence[int]) -> str:
        """Empty where the template does not show where that lies."""
        exchange = [Message("user", _PROBE), Message("assistant", _PROBE)]
        before, after, *_ = *self.text(exchange, prompt=False).split(_PROBE), ""
        header = before[max((match.start() for match in self._special_token.finditer(before)), default=0) :]
        text = self._tokenizer.decode(conversation_ids, special=True)
        return text.partition(after)[0].rpartition(header)[2] if header and after and after in text else ""

    def _find_end_ids(self) -> list[int]:
        """The last reply may end otherwise than an earlier one."""
        exchange = [Message("user", "Hello"), Message("assistant", _PROBE)]
        ends = []
        for rest in self.text(exchange * 2, prompt=False).split(_PROBE)[1:]:
            if end := self._special_token.match(rest.lstrip()):
                ends.append(self._special_ids[end[0]])
        return list(dict.fromkeys(ends))

    def _find_reply(self, messages: list[Message], index: int, text: str) -> int:
        """Where the prompt for it ends. Where later turns change that prompt, where its own words begin."""
        if index and text.startswith(prompt := self._text_with_stand_ins(messages[:index], prompt=True)):
            return len(prompt)
        changed = [*messages[:index], Message("assistant", _PROBE), *messages[index + 1 :]]
        return len(commonprefix([text, self._text_with_stand_ins(changed, prompt=False)]))  # noqa: RUF071

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        def escape(content: str) -> str:
            content = _RESERVED.sub("\ufffd", content.encode(errors="replace").decode())
            found = 1
            while found:
                content, found = self._special_token.subn(_break_token, content)
            return content

        return [message._replace(content=escape(message.content)) for message in messages]

    def _text_with_stand_ins(self, escaped: Sequence[Message], *, prompt: bool) -> str:
        """Only the template's own special tokens are still whole, and so get their stand-ins."""
        text = self.text(escaped, prompt=prompt)
        text = self._special_token.sub(lambda match: stand_in_for(self._special_ids[match[0]]), text)
        return text.replace(_ESCAPE, "")


def _break_token(match: re.Match[str]) -> str:
    return match[0][0] + _ESCAPE + match[0][1:]
