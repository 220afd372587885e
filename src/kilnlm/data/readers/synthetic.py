"""The copy-paste task as a source: n random symbols, a delimiter, and the copy, which alone has a loss."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from pydantic import ValidationError, model_validator

from kilnlm.config.keys import explain_validation_error
from kilnlm.config.values import Count, Section, Whole
from kilnlm.data.readers.records import ReadWarning, Record, TokenRow
from kilnlm.runtime.errors import UserError

NAME = "copy-paste"
_DELIMITER = 2
_FIRST_SYMBOL = 3  # ByT5's id for byte 0


class Task(Section):
    symbols: Count = 256
    min_len: Count = 1
    max_len: Count = 1023
    rows: Count | None = None
    seed: Whole = 0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.min_len <= self.max_len <= 10**7:
            raise ValueError(f"In {NAME}, min_len may not exceed max_len, nor max_len 1e7. Lower it.")
        return self


def is_copy_paste(path: str) -> bool:
    return path.partition(":")[0] == NAME


class CopyPaste:
    """An Input named `copy-paste` or `copy-paste:symbols=8,max_len=4`. Validation has its own seed."""

    def __init__(self, path: str, *, validation: bool) -> None:
        pairs = [pair.partition("=") for pair in path.partition(":")[2].split(",") if pair.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise UserError(f"Cannot read {path}. Write its settings as {NAME}:symbols=8,max_len=4.")
        try:
            self.task = Task.model_validate({key.strip().replace("-", "_"): value for key, _, value in pairs})
        except ValidationError as error:
            raise explain_validation_error(
                error, [f"{NAME}.{key}" for key in Task.model_fields], within=NAME
            ) from None
        self.name, self._validation = path, validation
        self._rows_read = 0
        self.rows = self.task.rows or (1000 if validation else 100_000)
        self.size = 4 * self.rows * (self.task.min_len + self.task.max_len + 1)  # 4 bytes per token
        self.stamp = f"{NAME} {self.task.model_dump_json()} {validation}"

    def records(self) -> Iterator[Record]:
        task = self.task
        random = np.random.RandomState([task.seed % 2**32, self._validation])  # stable across NumPy versions
        for row in range(self.rows):
            length = random.randint(task.min_len, task.max_len + 1)
            symbols = random.randint(task.symbols, size=length, dtype=np.int64) + _FIRST_SYMBOL
            self._rows_read = row + 1
            ids = np.concatenate([symbols, [_DELIMITER], symbols])
            yield TokenRow(ids, np.arange(len(ids)) > length)

    def take_warnings(self) -> list[ReadWarning]:
        return []

    def fraction_read(self) -> float:
        return self._rows_read / self.rows
