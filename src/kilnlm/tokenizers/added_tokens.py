"""Corrections to a tokenizer's added tokens, which the `tokenizers` library can only add to."""

from collections.abc import Collection

import orjson
import tokenizers

from kilnlm.tokenizers.json_tokenizer import BYTE_FALLBACK_TOKEN, is_bracketed, list_special_tokens
from kilnlm.tokenizers.tokenizer_config import Configs, named_tokens


def ids_around_a_text(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """What its post-processor puts before a text, and after it."""
    if backend.post_processor is None:
        return [], []
    text = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0})).encode("text")
    whole = backend.post_processor.process(text)
    position = whole.special_tokens_mask.index(0)
    return whole.ids[:position], whole.ids[position + 1 :]


def drop_special_tokens_beyond(
    vocab_size: object, backend: tokenizers.Tokenizer, configs: Configs, keep: Collection[str] = ()
) -> tuple[tokenizers.Tokenizer, Configs]:
    """Without the last special tokens, where the embedding has no rows for them and no text is given their ids."""
    if not isinstance(vocab_size, int):
        return backend, configs
    before, after = ids_around_a_text(backend)
    dropped = set()
    for token_id, added in sorted(backend.get_added_tokens_decoder().items(), reverse=True):
        is_needed = token_id in before + after or backend.model.token_to_id(added.content) is not None
        if token_id < vocab_size or not added.special or is_needed or added.content in keep:
            break
        dropped.add(added.content)
    if not dropped:
        return backend, configs

    spec = orjson.loads(backend.to_str())
    spec["added_tokens"] = [added for added in spec["added_tokens"] if added["content"] not in dropped]
    remaining = {}
    for file, config in configs.items():
        names = {name for name, token in named_tokens(config) if token in dropped}
        remaining[file] = {key: value for key, value in config.items() if key not in names}
    return tokenizers.Tokenizer.from_str(orjson.dumps(spec).decode()), remaining


def unmark_ordinary_tokens(
    backend: tokenizers.Tokenizer, role_ids: Collection[int | None]
) -> tokenizers.Tokenizer:
    """transformers marks each token that has a role as special, and text is never encoded as a special token.

    With `pad_token: "!"`, that would delete each "!". A single character has no other spelling, whatever its role.
    """
    ordinary = {
        token_id: token
        for token_id, token in list_special_tokens(backend).items()
        if (token_id in role_ids or len(token) == 1) and _is_made_from_text(backend, token)
    }
    if not ordinary:
        return backend
    spec = orjson.loads(backend.to_str())
    # Text is still split at such a token, as in transformers, unless its name is not its text, as with `Ġthe`.
    spec["added_tokens"] = [
        added | {"special": False} if added["id"] in ordinary else added
        for added in spec["added_tokens"]
        if added["id"] not in ordinary
        or backend.decode([added["id"]], skip_special_tokens=False) == added["content"]
    ]
    return tokenizers.Tokenizer.from_str(orjson.dumps(spec).decode())


def _is_made_from_text(backend: tokenizers.Tokenizer, token: str) -> bool:
    """Whether it is in the alphabet, or merges give it."""
    model = backend.model
    if is_bracketed(token) or model.token_to_id(token) is None:
        return False
    if len(token) == 1 or BYTE_FALLBACK_TOKEN.fullmatch(token):
        return True
    is_spelled = all(model.token_to_id(character) is not None for character in token)
    return isinstance(model, tokenizers.models.BPE) and is_spelled and len(model.tokenize(token)) == 1
