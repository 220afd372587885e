"""A `tokenizer.json` as llama.cpp's vocabulary.

GGUF stores the tokens and merges, but only the name of a pre-tokenizer that is built into llama.cpp. A tokenizer
that matches none of those is refused. `gguf_differences.py` looks for what is left to differ in one that matches.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.byte_level import MARK_AWARE_PATTERN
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
    (_SPLIT_PATTERN % r"\p{N}{1,3}", "bytes"): "dbrx",
    (_SPLIT_PATTERN % r"\p{N}", "bytes"): "qwen2",
    (MARK_AWARE_PATTERN, "bytes"): "qwen35",
}
IGNORES_MERGES = "llama-bpe"
"""The name also decides `ignore_merges`. This one splits as `dbrx` does, and is the only one here that has it."""
# llama.cpp wants at least one merge, and a byte tokenizer has none. The byte 0xFF never occurs in UTF-8.
_UNUSED_MERGE = "\xff \xff"
# GGUF has no list of stop ids, but llama.cpp ends generation at the token under each of these keys.
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


@dataclass(frozen=True)
class Vocabulary:
    spec: Json
    """The tokenizer.json."""
    pre_tokenizer: str | None
    """llama.cpp's name for the rules of a byte-level BPE; None for a SentencePiece BPE."""
    adds_space_prefix: bool = False

    def merge_ranks(self) -> dict[str, int]:
        """For each token that a merge gives, the rank of the first such merge."""
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(self.spec["model"]["merges"]):
            ranks.setdefault("".join(pair), rank)
        return ranks


def match_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    """Choose between llama.cpp's byte-level BPE and its SentencePiece BPE."""
    spec = _read_tokenizer_json(tokenizer)
    model = spec.get("model", {})
    if model.get("type") != "BPE":
        raise UserError("GGUF export for llama.cpp needs a BPE tokenizer. Export with --format hf.")
    pre_tokenizers = flatten_sequence(spec["pre_tokenizer"])
    steps = tuple(map(_name_step, pre_tokenizers))
    normalizers = set(map(_name_step, flatten_sequence(spec["normalizer"])))
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")

    if steps in _PRE_TOKENIZER_NAMES and normalizers <= {"NFC"} and not has_affixes:
        name = _PRE_TOKENIZER_NAMES[steps]
        return Vocabulary(spec, IGNORES_MERGES if name == "dbrx" and model.get("ignore_merges") else name)
    is_sentencepiece = model.get("byte_fallback") and steps in ((), ("Metaspace",))
    if is_sentencepiece and normalizers <= {"Prepend", "Replace", " "} and not has_affixes:
        metaspace_prepends = any(step.get("prepend_scheme") != "never" for step in pre_tokenizers)
        return Vocabulary(spec, None, adds_space_prefix="Prepend" in normalizers or metaspace_prepends)
    raise UserError(
        "llama.cpp has no match for this tokenizer's rules, and would give other ids. It can take bpe:N, bytes, "
        "byt5 and the tokenizers of GPT-2, SmolLM, Qwen and Llama. Export with --format hf."
    )


def write_vocabulary(writer: "GGUFWriter", vocabulary: Vocabulary, vocab_size: int) -> None:
    """`vocab_size` is the embedding's, which may be padded past the tokenizer's."""
    tokens, token_types = _list_tokens(vocabulary.spec, vocab_size)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    merges = vocabulary.spec["model"]["merges"]
    if vocabulary.pre_tokenizer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
        writer.add_token_merges([" ".join(pair) for pair in merges] or [_UNUSED_MERGE])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        # SentencePiece merges the pair whose result scores highest, so an earlier merge gets a higher score.
        ranks = vocabulary.merge_ranks()
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(vocabulary.adds_space_prefix)


def write_special_tokens(writer: "GGUFWriter", source: SavedModel, tokenizer: Tokenizer) -> None:
    """BOS, the stop ids and the chat templates."""
    writer.add_bos_token_id(tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id)
    writer.add_add_bos_token(source.marks == "bos_eos" and tokenizer.bos_id is not None)
    writer.add_add_eos_token(False)  # llama-completion aborts on a model that has it
    if source.adds_eos:
        notices.warn(
            "In transformers this tokenizer appends EOS to each text. llama.cpp will not, as it could not "
            "continue such a prompt."
        )
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    templates = tokenizer.chat_templates
    writer.add_chat_template([{"name": name, "template": template} for name, template in templates.items()])

    stop_ids = list(dict.fromkeys([tokenizer.eos_id, *source.stop_ids]))
    for role, token_id in zip(_STOP_ROLES, stop_ids, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token_id)
    if len(stop_ids) > len(_STOP_ROLES):
        notices.warn(
            f"GGUF has room for {len(_STOP_ROLES)} stop ids, so llama.cpp may run on past "
            f"{stop_ids[len(_STOP_ROLES) :]}. Give it their text as stop strings."
        )


def _read_tokenizer_json(tokenizer: Tokenizer) -> Json:
    """Empty for a tokenizer that has none."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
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


def flatten_sequence(step: Json | None) -> list[Json]:
    """A normalizer or a pre-tokenizer as a list of steps, with each `Sequence` replaced by its members."""
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    members = step.get("pretokenizers") or step.get("normalizers") or []
    return [inner for member in members for inner in flatten_sequence(member)]


def _name_step(step: Json) -> str:
    """A short name for a step of a normalizer or a pre-tokenizer; for one with a regex, that regex."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "GPT-2" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    if step["type"] == "Split" and step["behavior"] != "Isolated":
        # These patterns match all text, so keeping the matches alone is the same as isolating them.
        keeps_matches = step["behavior"] == "Removed" and step["invert"]
        if not keeps_matches:
            return "Split"
    return step.get("pattern", {}).get("Regex", step["type"])
