"""Any tokenizer that a `tokenizer.json` describes."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import tokenizers
from numpy.typing import NDArray

from kilnlm.runtime.files import write_json, write_text
from kilnlm.tokenizers.base import BulkEncoder
from kilnlm.tokenizers.bulk import CheckedEncoder

_FALLBACK_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class JsonTokenizer:
    ids_per_symbol = 1

    def __init__(
        self, backend: tokenizers.Tokenizer, *, eos_id: int, bos_id: int | None, pad_id: int | None = None
    ) -> None:
        self.eos_id: int | None = eos_id
        self.bos_id, self.pad_id = bos_id, pad_id
        # Settings for fine-tuning, which would lose text or make its ids random.
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        marks = {mark for mark in (eos_id, bos_id, pad_id) if mark is not None} - special_tokens(
            backend
        ).keys()
        backend.add_special_tokens([backend.id_to_token(mark) for mark in marks])
        backend.encode_special_tokens = True
        self._backend = backend
        self._special = special_tokens(backend)
        self._json: str = backend.to_str()

        spec = orjson.loads(self._json)
        vocab = spec["model"]["vocab"]
        highest = max(vocab.values(), default=-1) if isinstance(vocab, dict) else len(vocab) - 1
        self.vocab_size: int = max(highest, *backend.get_added_tokens_decoder()) + 1
        self._fingerprint = _fingerprint(spec)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _text_only(self) -> tokenizers.Tokenizer:
        """A backend from which text cannot draw a special id.

        Turning off the added tokens is not enough where the model's own vocabulary spells them, as T5's does.
        """
        unknown = getattr(self._backend.model, "unk_token", None)
        if not any(
            token != unknown and index in self._backend.encode(token).ids
            for index, token in self._special.items()
        ):
            return self._backend
        return tokenizers.Tokenizer.from_str(self._json_without_special_strings())

    def _json_without_special_strings(self) -> str:
        """The same ids, with the special ones spelled in noncharacters."""
        names = {token: f"\U0010fffe{index}\U0010fffe" for index, token in self._special.items()}
        spec = orjson.loads(self._json)
        model = spec["model"]
        for added in spec["added_tokens"]:
            added["content"] = names.get(added["content"], added["content"])
        if isinstance(model["vocab"], dict):
            for token in names.keys() & model["vocab"].keys():
                model["vocab"][names[token]] = model["vocab"].pop(token)
        else:
            model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))
            ]
        return orjson.dumps(spec).decode()

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # a lone surrogate, as from a command line
        return self._text_only.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def bulk_encoder(self, *, parse_special: bool = False) -> BulkEncoder:
        if parse_special:
            return CheckedEncoder(tokenizers.Tokenizer.from_str(self._json), lambda: self._json)
        # Under Llama 2's rules `fastokens` finds special tokens in text even when told not to.
        return CheckedEncoder(self._text_only, self._json_without_special_strings)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        known = [int(index) for index in ids if 0 <= index < self.vocab_size]
        return self._backend.decode(known, skip_special_tokens=not special)

    def byte_lengths(self) -> NDArray[np.float64]:
        return self._byte_lengths

    @cached_property
    def _byte_lengths(self) -> NDArray[np.float64]:
        backend = self._backend
        prefix = getattr(backend.model, "continuing_subword_prefix", None)
        suffix = getattr(backend.model, "end_of_word_suffix", None)

        def spelled_length(token: str) -> int:
            if _FALLBACK_BYTE.fullmatch(token):
                return 1
            if prefix:
                token = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
            if suffix:
                token = token.replace(suffix, " ")
            return len(token.replace("▁", " ").encode())

        byte_level = "ByteLevel" in f"{backend.pre_tokenizer}{backend.decoder}"
        vocab = backend.get_vocab(with_added_tokens=False)
        lengths = np.zeros(self.vocab_size)
        lengths[list(vocab.values())] = list(map(len if byte_level else spelled_length, vocab))
        for index, added in backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    def save(self, folder: Path, *, add_bos: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        marks = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id}
        names = {key: None if index is None else self._special[index] for key, index in marks.items()}
        text, bos = self._json, names["bos_token"]
        if add_bos and bos is not None:
            backend = tokenizers.Tokenizer.from_str(text)
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=["bos", "$A"],
                pair=["bos", "$A", "bos:1", "$B:1"],
                special_tokens=[{"id": "bos", "ids": [self.bos_id], "tokens": [bos]}],
            )
            text = backend.to_str()
        write_text(folder / "tokenizer.json", text)
        write_json(
            folder / "tokenizer_config.json",
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                **names,
                "model_input_names": ["input_ids", "attention_mask"],
                "clean_up_tokenization_spaces": False,
            },
        )


def special_tokens(backend: tokenizers.Tokenizer) -> dict[int, str]:
    return {
        index: added.content for index, added in backend.get_added_tokens_decoder().items() if added.special
    }


def _fingerprint(spec: dict[str, Any]) -> str:
    def settings(value: Any) -> Any:
        # Without what is off, so that an option which a later `tokenizers` adds changes nothing.
        if isinstance(value, dict):
            return {key: settings(inner) for key, inner in value.items() if inner}
        return [settings(inner) for inner in value] if isinstance(value, list) else value

    vocab, merges = spec["model"].pop("vocab"), spec["model"].pop("merges", [])
    if isinstance(vocab, list):  # Unigram scores can move in the last digit each time they are parsed
        vocab = [[token, round(score, 6)] for token, score in vocab]
    rules = settings([spec[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")])
    return hashlib.sha256(
        orjson.dumps(rules, option=orjson.OPT_SORT_KEYS) + orjson.dumps([vocab, merges])
    ).hexdigest()
