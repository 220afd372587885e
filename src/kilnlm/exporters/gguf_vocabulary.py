"""A `tokenizer.json` as llama.cpp's vocabulary. Rules that llama.cpp does not have are refused."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# The steps of a pre-tokeniser, and llama.cpp's name for them.
_PRE_TOKENISERS = {
    ("GPT-2",): "gpt-2",
    ("digits", "GPT-2"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
}
_NEVER_IN_UTF8 = "\xff \xff"


def _parts(rule: dict[str, Any] | None) -> list[dict[str, Any]]:
    inner = rule and (rule.get("pretokenizers") or rule.get("normalizers"))
    return [part for one in inner for part in _parts(one)] if inner else [rule] if rule else []


def _step(rule: dict[str, Any]) -> str:
    if rule["type"] == "ByteLevel" and not rule.get("add_prefix_space"):
        return "GPT-2" if rule.get("use_regex", True) else "bytes"
    if rule["type"] == "Digits" and rule.get("individual_digits"):
        return "digits"
    return rule.get("pattern", {}).get("Regex", rule["type"])


def _write_rules(writer: Any, spec: dict[str, Any], tokens: list[str]) -> None:
    model, splitting = spec["model"], _parts(spec["pre_tokenizer"])
    normalising = {rule["type"] for rule in _parts(spec["normalizer"])}
    steps = tuple(map(_step, splitting))
    if model["type"] == "BPE" and steps in _PRE_TOKENISERS and normalising <= {"NFC"}:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_PRE_TOKENISERS[steps])
        writer.add_token_merges(
            [" ".join(pair) for pair in model["merges"]] or [_NEVER_IN_UTF8]
        )  # it wants one
    elif (
        model.get("byte_fallback")
        and model["type"] == "BPE"
        and steps in ((), ("Metaspace",))
        and (normalising <= {"Prepend", "Replace"})
    ):
        # SentencePiece merges the pair whose result scores highest.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
        prefixed = "Prepend" in normalising or any(
            rule.get("prepend_scheme") != "never" for rule in splitting
        )
        writer.add_add_space_prefix(prefixed)
    else:
        raise UserError(
            "llama.cpp has no match for this tokenizer's rules, and would give other ids. It can take bpe:N, bytes, "
            "byt5 and the tokenizers of GPT-2, SmolLM, Qwen and Llama. Export with --format hf."
        )


def write_vocabulary(writer: Any, tokenizer: Tokenizer, rows: int, *, add_bos: bool) -> None:
    """One token for each of the embedding's `rows`."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        saved = Path(folder, "tokenizer.json")
        spec = json.loads(saved.read_bytes()) if saved.exists() else {}
    if not isinstance(vocab := spec.get("model", {}).get("vocab"), dict):
        raise UserError("GGUF export needs a BPE tokenizer. Export with --format hf.")
    tokens, kinds = [f"[PAD{index}]" for index in range(rows)], [_UNUSED] * rows
    for token, index in vocab.items():
        is_byte = spec["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[index], kinds[index] = token, _BYTE if is_byte else _NORMAL
    for added in spec["added_tokens"]:
        kind = _CONTROL if added["special"] else _USER_DEFINED
        unknown = added["content"] == spec["model"].get("unk_token")
        tokens[added["id"]], kinds[added["id"]] = added["content"], _UNKNOWN if unknown else kind
    _write_rules(writer, spec, tokens)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_bos_token_id(tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id)
    writer.add_add_bos_token(add_bos and tokenizer.bos_id is not None)
    writer.add_add_eos_token(False)
