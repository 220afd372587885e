"""`generate` and `stream` continue a prompt, and `chat` answers one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

from kilnlm.inference.argument_types import NUMBER, TEXT, WHOLE_NUMBER, check_types, optional
from kilnlm.inference.chat_session import Chat
from kilnlm.inference.generation import SamplingParams
from kilnlm.inference.inference_model import InferenceModel, ModelOrPath
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system.terminal import quote
from kilnlm.tokenizers.chat_template import has_chat_template

_ROLES = ("system", "user", "assistant")


def stream(
    model: ModelOrPath,
    /,
    prompt: str = "",
    *,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    tokenizer: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Iterator[str]:
    """The continuation of `prompt`, in chunks of text as it is generated. It ends early at a stop id."""
    notices.start()
    check_types(TEXT, prompt=prompt)
    sampling = _checked_sampling(max_new_tokens, temperature, top_k, top_p, seed)
    loaded = InferenceModel(model, device=device, trusted=trust_remote_code)
    generator = loaded.text_generator(loaded.require_tokenizer(tokenizer))
    return generator.continue_prompt(prompt, max_new_tokens, sampling)


def generate(model: ModelOrPath, /, prompt: str = "", **options: Any) -> str:
    """The prompt and its continuation. Takes the options of `stream`."""
    continuation = stream(model, prompt, **options)
    return prompt + "".join(continuation)


@overload
def chat(model: ModelOrPath, /, prompt: None = None, **options: Any) -> Chat: ...
@overload
def chat(model: ModelOrPath, /, prompt: str | Sequence[Mapping[str, str]], **options: Any) -> str: ...
def chat(  # type: ignore[misc]  # the overloads leave the options unnamed
    model: ModelOrPath,
    /,
    prompt: str | Sequence[Mapping[str, str]] | None = None,
    *,
    system: str | None = None,
    max_new_tokens: int = 500,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    tokenizer: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> str | Chat:
    """The reply to a message, or to a list of messages with `role` and `content`. With neither, a `Chat`."""
    notices.start()
    check_types(optional(TEXT), system=system)
    sampling = _checked_sampling(max_new_tokens, temperature, top_k, top_p, seed)
    messages = [] if prompt is None else _checked_messages(prompt)
    if system is not None and messages and messages[0]["role"] == "system":
        raise UserError("There are two system prompts: `system`, and the first message. Leave one out.")
    loaded = InferenceModel(model, device=device, trusted=trust_remote_code)
    chosen = loaded.require_tokenizer(tokenizer)
    if not has_chat_template(chosen):
        name = quote(loaded.name)
        raise UserError(
            f"{loaded.name} is a base model, with no chat template. `kilnlm generate {name} --prompt TEXT` continues a "
            f"text. To talk to it, first train it on conversations: "
            f"kilnlm train --data chats.jsonl --model.init_from {name}"
        )
    session = Chat(loaded.text_generator(chosen), sampling, max_new_tokens, system)
    if prompt is None:
        return session
    session.messages += messages[:-1]
    return session.reply(messages[-1]["content"])


def _checked_messages(prompt: object) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if isinstance(messages, list | tuple) and all(isinstance(one, Mapping) for one in messages):
        checked = [{key: one.get(key) for key in ("role", "content")} for one in messages]
        if (
            checked
            and checked[-1]["role"] == "user"
            and all(one["role"] in _ROLES and isinstance(one["content"], str) for one in checked)
        ):
            return checked
    raise UserError(
        "The prompt must be a text, or a list of messages like {'role': 'user', 'content': TEXT} "
        "that ends with the user's. The other roles are system and assistant."
    )


def _checked_sampling(
    max_new_tokens: int, temperature: float, top_k: int | None, top_p: float, seed: int
) -> SamplingParams:
    check_types(NUMBER, temperature=temperature, top_p=top_p)
    check_types(WHOLE_NUMBER, max_new_tokens=max_new_tokens, seed=seed)
    check_types(optional(WHOLE_NUMBER), top_k=top_k)
    sampling = SamplingParams(temperature, top_k, top_p, int(seed))
    if max_new_tokens < 0:
        raise UserError(f"--max-new-tokens is {max_new_tokens}. Give 0 or more.")
    return sampling
