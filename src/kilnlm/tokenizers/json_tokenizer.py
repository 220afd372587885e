"""Any tokenizer that a `tokenizer.json` describes, run by Hugging Face's `tokenizers` library."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import tokenizers
from numpy.typing import NDArray

from kilnlm.runtime.files import write_json, write_text
from kilnlm.tokenizers.base import BulkEncoder
from kilnlm.tokenizers.fast_encoder import VerifiedFastEncoder
from kilnlm.tokenizers.tokenizer_config import TOKENIZER_CONFIG, chat_template_entry, named_tokens

BYTE_FALLBACK_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SENTENCEPIECE_SPACE = "▁"
_NONCHARACTER = "\U0010fffe"  # Unicode reserves it for a program's internal use, so text does not hold it
_UNIGRAM_SCORE_DIGITS = 6  # the last digit of a score can move each time it is parsed


class JsonTokenizer:
    ids_per_symbol = 1

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        eos_id: int,
        bos_id: int | None,
        pad_id: int | None = None,
    ) -> None:
        self.eos_id: int | None = eos_id
        self.bos_id = bos_id
        self.pad_id = pad_id
        self.adds_bos = False
        self.adds_eos = False
        self.chat_templates: Mapping[str, str] = {}
        self.settings: Mapping[str, Any] = {}
        self.departs_from_file = False
        """transformers built it, and it splits text in another way than its tokenizer.json says."""
        # A file may carry settings from fine-tuning, which would lose text, add tokens or make the ids
        # random.
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        # A role makes a token such as `</s>` special. An ordinary one, such as `!`, is still needed for text.
        role_ids = {token_id for token_id in (eos_id, bos_id, pad_id) if token_id is not None}
        not_yet_special = map(backend.id_to_token, role_ids - list_special_tokens(backend).keys())
        backend.add_special_tokens([token for token in not_yet_special if token and is_bracketed(token)])
        backend.encode_special_tokens = True  # which means: encode their strings as ordinary text
        self._backend = backend
        self.special_tokens = list_special_tokens(backend)
        self._json: str = backend.to_str()

        spec = orjson.loads(self._json)
        # Token to id; for Unigram, a list of [token, score] in the order of the ids.
        vocab = spec["model"]["vocab"]
        max_model_id = max(vocab.values(), default=-1) if isinstance(vocab, dict) else len(vocab) - 1
        self.vocab_size: int = max([max_model_id, *backend.get_added_tokens_decoder()]) + 1
        self._fingerprint = _compute_fingerprint(spec)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def vocabulary(self, *, with_added_tokens: bool = True) -> dict[str, int]:
        return self._backend.get_vocab(with_added_tokens=with_added_tokens)

    @cached_property
    def _text_only_backend(self) -> tokenizers.Tokenizer:
        """A backend that never encodes text as a special token.

        Turning off the added tokens is not enough where the model's own vocabulary spells them, as T5's does.
        """
        unk_token = getattr(self._backend.model, "unk_token", None)
        for token_id, token in self.special_tokens.items():
            if token != unk_token and token_id in self._backend.encode(token).ids:
                return self._stand_in_backend
        return self._backend

    def _json_without_special_strings(self) -> str:
        """The same tokenizer, with each special token renamed to a string that no text holds."""
        renamed = {token: stand_in_for(token_id) for token_id, token in self.special_tokens.items()}
        spec = orjson.loads(self._json)
        model = spec["model"]
        for added in spec["added_tokens"]:
            added["content"] = renamed.get(added["content"], added["content"])
        if isinstance(model["vocab"], dict):
            for token in renamed.keys() & model["vocab"].keys():
                model["vocab"][renamed[token]] = model["vocab"].pop(token)
        else:
            model["vocab"] = [[renamed.get(token, token), score] for token, score in model["vocab"]]
        if model.get("unk_token") in renamed:
            model["unk_token"] = renamed[model["unk_token"]]
        if "merges" in model:  # a merge may neither use nor produce a token that is gone
            model["merges"] = [
                pair for pair in model["merges"] if renamed.keys().isdisjoint((*pair, "".join(pair)))
            ]
        return orjson.dumps(spec).decode()

    @cached_property
    def _parsing_backend(self) -> tokenizers.Tokenizer:
        """A backend that gives special-token strings their ids, as transformers does."""
        return tokenizers.Tokenizer.from_str(self._json)

    @cached_property
    def _stand_in_backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._json_without_special_strings())

    def encode_with_stand_ins(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """A special token is written as its `stand_in_for`, and its own string is text."""
        return self._stand_in_backend.encode_batch(texts, add_special_tokens=False)

    def with_special_tokens(self, tokens: Sequence[str]) -> "JsonTokenizer":
        """A copy. Those that it lacks get the next ids."""
        assert self.eos_id is not None
        backend = tokenizers.Tokenizer.from_str(self._json)
        backend.add_special_tokens([token for token in tokens if token not in self.special_tokens.values()])
        extended = JsonTokenizer(backend, eos_id=self.eos_id, bos_id=self.bos_id, pad_id=self.pad_id)
        for name in ("adds_bos", "adds_eos", "chat_templates", "settings", "departs_from_file"):
            setattr(extended, name, getattr(self, name))
        return extended

    def tokens_by_role(self) -> dict[str, str]:
        """Such as `eos_token`, as a chat template knows them."""
        role_ids = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id}
        roles = {
            role: self._backend.id_to_token(token_id)
            for role, token_id in role_ids.items()
            if token_id is not None
        }
        named = {name: token for name, token in named_tokens(self.settings) if name}
        return named | {role: token for role, token in roles.items() if token}

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # a lone surrogate, as from a command line
        backend = self._parsing_backend if parse_special else self._text_only_backend
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def bulk_encoder(self, *, parse_special: bool = False) -> BulkEncoder:
        if parse_special:
            return VerifiedFastEncoder(self._parsing_backend, lambda: self._json)
        # Under Llama 2's rules `fastokens` finds special tokens in text even when told not to.
        return VerifiedFastEncoder(self._text_only_backend, self._json_without_special_strings)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        known = [int(token_id) for token_id in ids if 0 <= token_id < self.vocab_size]
        return self._backend.decode(known, skip_special_tokens=not special)

    def byte_lengths(self) -> NDArray[np.float64]:
        return self._byte_lengths

    @cached_property
    def _byte_lengths(self) -> NDArray[np.float64]:
        backend = self._backend
        prefix = getattr(backend.model, "continuing_subword_prefix", None)  # WordPiece's "##"
        suffix = getattr(backend.model, "end_of_word_suffix", None)  # such as "</w>"

        def decoded_length(token: str) -> int:
            if BYTE_FALLBACK_TOKEN.fullmatch(token):
                return 1
            if prefix:
                token = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
            if suffix:
                token = token.replace(suffix, " ")
            return len(token.replace(_SENTENCEPIECE_SPACE, " ").encode())

        # A byte-level vocabulary spells each byte as one character.
        is_byte_level = "ByteLevel" in f"{backend.pre_tokenizer}{backend.decoder}"
        token_length = len if is_byte_level else decoded_length
        vocab = backend.get_vocab(with_added_tokens=False)
        lengths = np.zeros(self.vocab_size)
        lengths[list(vocab.values())] = [token_length(token) for token in vocab]
        for token_id, added in backend.get_added_tokens_decoder().items():
            lengths[token_id] = 0 if added.special else len(added.content.encode())
        return lengths

    def save(self, folder: Path, *, add_bos: bool = False, add_eos: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        role_ids = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id}
        role_tokens = {
            role: None if token_id is None else self._backend.id_to_token(token_id)
            for role, token_id in role_ids.items()
        }
        roles: dict[str, Any] = dict(role_tokens)
        for role, token_id in role_ids.items():
            if token_id is not None and token_id not in self._backend.get_added_tokens_decoder():
                del roles[role]  # transformers would add a token that is named, and split text at it
                roles[f"{role}_id"] = token_id
        tokenizer_json = self._json
        before = ["bos_token"] if add_bos and self.bos_id is not None else []
        after = ["eos_token"] if add_eos else []
        if before or after:
            backend = tokenizers.Tokenizer.from_str(tokenizer_json)
            first, second = [*before, "$A", *after], [*before, "$B", *after]
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=first,
                pair=first + [f"{piece}:1" for piece in second],
                special_tokens=[
                    {"id": role, "ids": [role_ids[role]], "tokens": [role_tokens[role]]}
                    for role in before + after
                ],
            )
            tokenizer_json = backend.to_str()
        write_text(folder / "tokenizer.json", tokenizer_json)
        write_json(
            folder / TOKENIZER_CONFIG,
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                **roles,
                "model_input_names": ["input_ids", "attention_mask"],
                "clean_up_tokenization_spaces": False,
                **self.settings,
                **chat_template_entry(self.chat_templates),
            },
        )


def stand_in_for(token_id: int) -> str:
    """For a special token: a string that no text holds."""
    return f"{_NONCHARACTER}{token_id}{_NONCHARACTER}"


def is_bracketed(token: str) -> bool:
    """Whether it is spelled as special tokens are: `</s>`, `[PAD]`."""
    return (
        len(token) > 2 and token[0] + token[-1] in ("<>", "[]") and not BYTE_FALLBACK_TOKEN.fullmatch(token)
    )


def list_special_tokens(backend: tokenizers.Tokenizer) -> dict[int, str]:
    return {
        token_id: added.content
        for token_id, added in backend.get_added_tokens_decoder().items()
        if added.special
    }


def _compute_fingerprint(spec: dict[str, Any]) -> str:
    """A hash of all in a parsed tokenizer.json that decides the ids. Cache keys and stored runs hold it."""
    vocab = spec["model"].pop("vocab")
    merges = spec["model"].pop("merges", [])
    if isinstance(vocab, list):
        vocab = [[token, round(score, _UNIGRAM_SCORE_DIGITS)] for token, score in vocab]
    settings = _drop_unset_options(
        [spec[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
    )
    content = orjson.dumps(settings, option=orjson.OPT_SORT_KEYS) + orjson.dumps([vocab, merges])
    return hashlib.sha256(content).hexdigest()


def _drop_unset_options(value: Any) -> Any:
    """So that an option which a later `tokenizers` adds, and leaves off, changes no fingerprint."""
    if isinstance(value, dict):
        return {key: _drop_unset_options(inner) for key, inner in value.items() if inner}
    if isinstance(value, list):
        return [_drop_unset_options(inner) for inner in value]
    return value
