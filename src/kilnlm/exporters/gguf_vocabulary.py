"""A `tokenizer.json` as llama.cpp's vocabulary.

GGUF stores the tokens and merges, but only the name of a pre-tokenizer that is built into llama.cpp. A tokenizer
that matches none of those is refused, as llama.cpp would silently give other ids.
"""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.json_tokenizer import BYTE_FALLBACK_TOKEN

if TYPE_CHECKING:  # an optional dependency
    from gguf import GGUFWriter

Json = dict[str, Any]

# Llama 3 and Qwen2 split text by the same pattern, but for how many digits they take at a time.
_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The steps of a byte-level pre-tokenizer, as `_name_step` gives them, and llama.cpp's name for it.
_PRE_TOKENIZER_NAMES = {
    ("GPT-2",): "gpt-2",
    ("digits", "GPT-2"): "smollm",
    (_SPLIT_PATTERN % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_SPLIT_PATTERN % r"\p{N}", "bytes"): "qwen2",
}
# llama.cpp wants at least one merge, and a byte tokenizer has none. The byte 0xFF never occurs in UTF-8.
_UNUSED_MERGE = "\xff \xff"


def write_vocabulary(writer: "GGUFWriter", tokenizer: Tokenizer, vocab_size: int, *, add_bos: bool) -> None:
    """`vocab_size` is the embedding's, which may be padded past the tokenizer's."""
    spec = _read_tokenizer_json(tokenizer)
    if not isinstance(spec.get("model", {}).get("vocab"), dict):
        raise UserError("GGUF export needs a BPE tokenizer. Export with --format hf.")
    tokens, token_types = _list_tokens(spec, vocab_size)
    _write_tokenizer_model(writer, spec, tokens)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_bos_token_id(tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id)
    writer.add_add_bos_token(add_bos and tokenizer.bos_id is not None)
    writer.add_add_eos_token(False)


def _read_tokenizer_json(tokenizer: Tokenizer) -> Json:
    """Empty for a tokenizer that has none."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        path = Path(folder, "tokenizer.json")
        return json.loads(path.read_bytes()) if path.exists() else {}


def _list_tokens(spec: Json, vocab_size: int) -> tuple[list[str], list[int]]:
    """The text and the `gguf.TokenType` of each id."""
    from gguf import TokenType

    model = spec["model"]
    tokens = [f"[PAD{token_id}]" for token_id in range(vocab_size)]
    token_types = [TokenType.UNUSED] * vocab_size
    for token, token_id in model["vocab"].items():
        is_byte = model.get("byte_fallback") and BYTE_FALLBACK_TOKEN.fullmatch(token)
        tokens[token_id] = token
        token_types[token_id] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in spec["added_tokens"]:
        tokens[added["id"]] = added["content"]
        if added["content"] == model.get("unk_token"):
            token_types[added["id"]] = TokenType.UNKNOWN
        elif added["special"]:
            token_types[added["id"]] = TokenType.CONTROL
        else:
            token_types[added["id"]] = TokenType.USER_DEFINED
    return tokens, token_types


def _write_tokenizer_model(writer: "GGUFWriter", spec: Json, tokens: list[str]) -> None:
    """Choose between llama.cpp's byte-level BPE (`gpt2`) and its SentencePiece BPE (`llama`)."""
    model = spec["model"]
    pre_tokenizers = _flatten_sequence(spec["pre_tokenizer"])
    normalizers = {normalizer["type"] for normalizer in _flatten_sequence(spec["normalizer"])}
    steps = tuple(map(_name_step, pre_tokenizers))
    is_bpe = model["type"] == "BPE"
    is_byte_level = steps in _PRE_TOKENIZER_NAMES and normalizers <= {"NFC"}
    is_sentencepiece = (
        model.get("byte_fallback") and steps in ((), ("Metaspace",)) and normalizers <= {"Prepend", "Replace"}
    )
    if is_bpe and is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_PRE_TOKENIZER_NAMES[steps])
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [_UNUSED_MERGE])
    elif is_bpe and is_sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_score_tokens(tokens, model["merges"]))
        metaspace_prepends = any(step.get("prepend_scheme") != "never" for step in pre_tokenizers)
        writer.add_add_space_prefix("Prepend" in normalizers or metaspace_prepends)
    else:
        raise UserError(
            "llama.cpp has no match for this tokenizer's rules, and would give other ids. It can take bpe:N, bytes, "
            "byt5 and the tokenizers of GPT-2, SmolLM, Qwen and Llama. Export with --format hf."
        )


def _score_tokens(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece merges the pair whose result scores highest, so an earlier merge gets a higher score."""
    first_rank: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        first_rank.setdefault("".join(pair), rank)
    return [-float(first_rank.get(token, len(merges))) for token in tokens]


def _flatten_sequence(step: Json | None) -> list[Json]:
    """A normalizer or a pre-tokenizer as a list of steps, with each `Sequence` replaced by its members."""
    if not step:
        return []
    members = step.get("pretokenizers") or step.get("normalizers")
    if not members:
        return [step]
    return [inner for member in members for inner in _flatten_sequence(member)]


def _name_step(step: Json) -> str:
    """A short name for a step of a pre-tokenizer; for a `Split`, its pattern."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "GPT-2" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    return step.get("pattern", {}).get("Regex", step["type"])
