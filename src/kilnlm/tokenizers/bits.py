"""Text as bits: each byte of UTF-8 is 8 bits, the highest first, and then an even-parity bit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import check_version, read_json, write_json
from kilnlm.tokenizers.base import BulkEncoder, Encoded
from kilnlm.tokenizers.byte_level import utf8_bytes

__all__ = ["decode_lenient", "decode_strict", "encode", "repair_parity"]

GROUP = 9
FORMAT_VERSION = 1
_FILE = "bit_tokenizer.json"


def _with_parity(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    bits = np.unpackbits(data[:, None], axis=1)
    return np.hstack([bits, bits.sum(1, keepdims=True, dtype=np.uint8) % 2]).ravel()


def _whole_groups(bits: Sequence[int]) -> NDArray[np.uint8]:
    values = np.asarray(bits)
    if len(values) % GROUP:
        raise UserError(f"{len(values)} bits are not whole groups of {GROUP}. Give 9 bits for each byte.")
    for index in np.flatnonzero((values != 0) & (values != 1))[:1]:
        raise UserError(f"Bit {index} is {values[index]}. Give only 0 and 1.")
    return values.astype(np.uint8).reshape(-1, GROUP)


def encode(data: str | bytes) -> list[int]:
    raw = data.encode(errors="replace") if isinstance(data, str) else data
    return _with_parity(np.frombuffer(raw, np.uint8)).tolist()


def decode_strict(bits: Sequence[int]) -> bytes:
    groups = _whole_groups(bits)
    for index in np.flatnonzero(groups.sum(1) % 2)[:1]:
        raise UserError(f"Byte {index} has bad parity. Use `repair_parity` or `decode_lenient`.")
    return np.packbits(groups[:, :8]).tobytes()


def decode_lenient(bits: Sequence[int]) -> tuple[str, int]:
    """For generated bits: the text of the whole groups, and how many of them have bad parity."""
    groups = _whole_groups(bits[: len(bits) // GROUP * GROUP])
    return np.packbits(groups[:, :8]).tobytes().decode(errors="replace"), int((groups.sum(1) % 2).sum())


def repair_parity(bits: Sequence[int]) -> tuple[list[int], int]:
    """The bits with every ninth computed again, and how many changed."""
    groups = _whole_groups(bits)
    mended = _with_parity(np.packbits(groups[:, :8]))
    return mended.tolist(), int((mended != groups.ravel()).sum())


class BitTokenizer:
    vocab_size = 2
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    ids_per_symbol = GROUP
    fingerprint = "bits with even parity"

    def encode(self, text: str) -> list[int]:
        return encode(text)

    def bulk_encoder(self, *, parse_special: bool = False) -> BulkEncoder:
        def encode_all(texts: list[str]) -> Encoded:
            data, offsets = utf8_bytes(texts)
            return _with_parity(data.astype(np.uint8)).astype(np.uint32), offsets * GROUP

        return encode_all

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return decode_lenient([bit for bit in ids if bit in (0, 1)])[0]

    def byte_lengths(self) -> NDArray[np.float64]:
        return np.full(2, 1 / GROUP)

    def save(self, folder: Path, *, add_bos: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / _FILE, {"format_version": FORMAT_VERSION})

    @staticmethod
    def is_in(folder: Path) -> bool:
        if found := (folder / _FILE).is_file():
            check_version(read_json(folder / _FILE).get("format_version"), FORMAT_VERSION, folder / _FILE)
        return found
