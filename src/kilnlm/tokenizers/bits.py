"""Text as bits: each byte of UTF-8 is 8 bits, the highest first, and then an even-parity bit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import check_version, read_json, write_json
from kilnlm.tokenizers.base import BulkEncoder, Encoded
from kilnlm.tokenizers.byte_level import encode_utf8

__all__ = ["decode_lenient", "decode_strict", "encode", "repair_parity"]

GROUP = 9
"""The bits that stand for one byte."""
FORMAT_VERSION = 1
_FILE = "bit_tokenizer.json"


def _with_parity(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    bits = np.unpackbits(data[:, None], axis=1)
    parity = bits.sum(axis=1, keepdims=True, dtype=np.uint8) % 2
    return np.hstack([bits, parity]).ravel()


def _as_groups(bits: Sequence[int]) -> NDArray[np.uint8]:
    values = np.asarray(bits)
    if len(values) % GROUP:
        raise UserError(f"{len(values)} bits are not whole groups of {GROUP}. Give 9 bits for each byte.")
    invalid = np.flatnonzero((values != 0) & (values != 1))
    if len(invalid):
        raise UserError(f"Bit {invalid[0]} is {values[invalid[0]]}. Give only 0 and 1.")
    return values.astype(np.uint8).reshape(-1, GROUP)


def _data_bytes(groups: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.packbits(groups[:, :8])


def _find_parity_errors(groups: NDArray[np.uint8]) -> NDArray[np.intp]:
    return np.flatnonzero(groups.sum(axis=1) % 2)


def encode(data: str | bytes) -> list[int]:
    """Nine bits for each byte. A string is encoded as UTF-8 first."""
    raw = data.encode(errors="replace") if isinstance(data, str) else data
    return _with_parity(np.frombuffer(raw, np.uint8)).tolist()


def decode_strict(bits: Sequence[int]) -> bytes:
    """The inverse of `encode`. Refuses an incomplete group, and any group with bad parity."""
    groups = _as_groups(bits)
    errors = _find_parity_errors(groups)
    if len(errors):
        raise UserError(f"Byte {errors[0]} has bad parity. Use `repair_parity` or `decode_lenient`.")
    return _data_bytes(groups).tobytes()


def decode_lenient(bits: Sequence[int]) -> tuple[str, int]:
    """For generated bits: the text of the whole groups, and how many of them have bad parity."""
    groups = _as_groups(bits[: len(bits) // GROUP * GROUP])
    text = _data_bytes(groups).tobytes().decode(errors="replace")
    return text, len(_find_parity_errors(groups))


def repair_parity(bits: Sequence[int]) -> tuple[list[int], int]:
    """The bits with every ninth computed again, and how many changed."""
    groups = _as_groups(bits)
    return _with_parity(_data_bytes(groups)).tolist(), len(_find_parity_errors(groups))


class BitTokenizer:
    """The bit transformer's tokenizer. It has no special tokens."""

    vocab_size = 2
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    ids_per_symbol = GROUP
    fingerprint = "bits with even parity"
    adds_bos = False
    adds_eos = False
    chat_templates: Mapping[str, str] = MappingProxyType({})
    settings: Mapping[str, Any] = MappingProxyType({})

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        return encode(text)

    def bulk_encoder(self, *, parse_special: bool = False) -> BulkEncoder:
        def encode_all(texts: list[str]) -> Encoded:
            data, offsets = encode_utf8(texts)
            return _with_parity(data.astype(np.uint8)).astype(np.uint32), offsets * GROUP

        return encode_all

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        text, _ = decode_lenient([bit for bit in ids if bit in (0, 1)])
        return text

    def byte_lengths(self) -> NDArray[np.float64]:
        return np.full(2, 1 / GROUP)

    def save(self, folder: Path, *, add_bos: bool = False, add_eos: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / _FILE, {"format_version": FORMAT_VERSION})

    @staticmethod
    def is_saved_in(folder: Path) -> bool:
        path = folder / _FILE
        if not path.is_file():
            return False
        check_version(read_json(path).get("format_version"), FORMAT_VERSION, path)
        return True
