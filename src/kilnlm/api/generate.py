"""`generate` and `stream`: continue a prompt."""

from collections.abc import Iterator
from typing import Any

from kilnlm.inference.argument_types import NUMBER, TEXT, WHOLE_NUMBER, check_types, optional
from kilnlm.inference.generation import SamplingParams
from kilnlm.inference.inference_model import InferenceModel, ModelOrPath
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError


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
    check_types(NUMBER, temperature=temperature, top_p=top_p)
    check_types(WHOLE_NUMBER, max_new_tokens=max_new_tokens, seed=seed)
    check_types(optional(WHOLE_NUMBER), top_k=top_k)
    sampling = SamplingParams(temperature, top_k, top_p, int(seed))
    if max_new_tokens < 0:
        raise UserError(f"--max-new-tokens is {max_new_tokens}. Give 0 or more.")
    loaded = InferenceModel(model, device=device, trusted=trust_remote_code)
    generator = loaded.text_generator(loaded.require_tokenizer(tokenizer))
    return generator.continue_prompt(prompt, max_new_tokens, sampling)


def generate(model: ModelOrPath, /, prompt: str = "", **options: Any) -> str:
    """The prompt and its continuation. Takes the options of `stream`."""
    continuation = stream(model, prompt, **options)
    return prompt + "".join(continuation)
