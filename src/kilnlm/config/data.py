"""The `data` section: the sources, and how they are read, tokenized and packed into sequences."""

import os
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kilnlm.config.values import (
    CONTENT,
    FREE,
    Count,
    Fraction,
    FractionUpToOne,
    PathText,
    Positive,
    Section,
    Whole,
    parse_comma_list,
)

FIRST_PIPELINE_VERSION = 1
LAST_VERSION_WITHOUT_CHAT = 2
"""The later one differs only in that conversations are recognised, and `bpe:N` reserves ChatML's markers."""
PIPELINE_VERSION = 3


def _parse_delimiter(value: str) -> str:
    delimiter = "\t" if value in ("tab", r"\t") else value
    if len(delimiter) != 1 or delimiter in '"\r\n\0':
        raise ValueError("should be `tab`, or one character other than a quotation mark or a line end")
    return delimiter


class ReadOptions(Section):
    """Set under `data` for all sources, or on one source for it alone."""

    format: Literal["text", "json", "csv"] | None = None
    """The format of the files. By default it is detected from their content."""
    text_field: str | None = None
    """The field or column that holds the text, or a dotted path to nested text, such as `messages.content`. It
    is detected where that is unambiguous."""
    conversations: bool | None = None
    """Whether the records are conversations. By default they are where they have the fields of one, and no text
    field. With `true`, `text_field` may name the list of messages."""
    delimiter: Annotated[str, AfterValidator(_parse_delimiter)] | None = None
    """The character between the cells of a CSV file, or `tab`. By default a comma, a tab, `;` or `|` is detected."""
    header_line: Whole | None = None
    """The line of a CSV file that names its columns, counted from 1. 0 for no header: the columns are then
    named `1`, `2` and so on. By default it is detected."""
    quoting: bool | None = None
    """Whether `"` encloses the cells of a CSV file (RFC 4180), or is plain text. By default it encloses them,
    except in the rows of a TSV file that cannot be meant that way."""
    encoding: str | None = None
    """The character encoding of text files, such as `cp1252`. UTF-8, -16 and -32 are detected, and a file
    in one of those is read as such whatever this says."""
    separator: str | None = None
    """A line that ends a document in plain text. By default `<|endoftext|>` lines do."""
    join_articles: bool = False
    """Join WikiText-style rows into articles, each starting at a ` = Title = ` row."""
    min_chars: Whole = 0
    """Skip documents with fewer characters."""
    max_rows: Count | None = None
    """Use only the first so many documents of a source, counted after skips."""
    max_bad_fraction: FractionUpToOne = Field(default=0.05, json_schema_extra=FREE)
    """Stop when more than this fraction of a file's records cannot be read."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The dtype of the token ids in pre-tokenized files that do not record it."""
    hub_config: str | None = None
    """The named configuration (subset) of a Hub data set."""
    split: str | None = None
    """The split of a Hub data set or a saved `DatasetDict`."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    pipeline_version: int = Field(default=PIPELINE_VERSION, ge=FIRST_PIPELINE_VERSION, le=PIPELINE_VERSION)
    """The version of the rules by which files become tokens and a validation split. A run keeps the version
    that it began with, and one that was stored without this key has version 1."""


class Source(ReadOptions):
    path: PathText
    """A file, a folder, a glob or a Hub data set."""
    name: str | None = None
    """The name of this source in logs."""
    weight: Positive | None = None
    """This source's weight in the data mixture: its part of the training tokens, relative to the others'."""


def _as_source_list(value: object) -> list[object]:
    """One source stands for a list of one, and a bare path for `{"path": ...}`."""
    sources = value if isinstance(value, list | tuple) else [value]
    return [
        {"path": os.fspath(source)} if isinstance(source, str | os.PathLike) else source for source in sources
    ]


Sources = Annotated[list[Source], BeforeValidator(_as_source_list)]


class DataConfig(ReadOptions):
    train: Sources = Field(default=[], json_schema_extra=CONTENT)
    """The training sources; `--data` for short."""
    val: Sources = Field(default=[], json_schema_extra=CONTENT)
    """The validation sources; `--val` for short."""
    weights: Annotated[list[Positive], BeforeValidator(parse_comma_list)] | None = None
    """The data mixture: one sampling weight per training source, such as `3,1`. By default each source is
    sampled in proportion to its size."""
    val_fraction: Fraction = 0.01
    """The fraction of the data that becomes the validation split, where there is no validation source. 0 for
    none."""
    chat_val_fraction: Fraction | None = None
    """`val_fraction` for the sources that hold conversations. By default up to 0.05, where there are few."""
    layout: Literal["packed", "rows"] | None = None
    """`packed` is sequence packing: documents are concatenated and cut into full sequences, with no padding.
    `rows` gives each document one sequence, truncated or padded. By default `rows` for data that carries its
    own labels, else `packed`."""
    marks: Literal["eos", "bos_eos", "none"] = "eos"
    """The BOS/EOS tokens around each document: `eos` appends an EOS token, `bos_eos` also prepends a BOS
    token, and `none` adds neither."""
    parse_special_tokens: bool = False
    """Encode special-token strings inside the text, such as `<|endoftext|>`, as those tokens and not as text."""
    mask_documents: bool = False
    """Document masking: in a packed sequence, attention does not cross a document boundary, and positions
    restart at each one. It is on by default for conversations, which without it get a sequence each."""
    chat_loss: Literal["assistant", "all"] | None = None
    """What is learnt of a conversation. `assistant`, the default: the replies, and the token that ends each.
    `all`: every token."""
    drop_duplicates: bool = False
    """Exact deduplication: keep only the first of a source's identical documents."""
    stream: bool = False
    """Streaming: start training once the first shard is tokenized, and read no more than the run needs."""
    shuffle_window: Count = 4_000_000
    """The shuffle buffer of a stream, in tokens."""
    workers: Whole = Field(default=0, json_schema_extra=FREE)
    """Threads that tokenize. 0 uses every core."""
    cache_dir: PathText | None = Field(default=None, json_schema_extra=FREE)
    """Where tokenized data is cached. By default `KILNLM_CACHE`, else the platform's cache folder."""

    @model_validator(mode="after")
    def _check_weight_count(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.train):
            raise ValueError(
                f"data.weights has {len(self.weights)} values for {len(self.train)} training sources. "
                "Give one weight for each source."
            )
        return self

    def with_inherited_options(self, source: Source) -> Source:
        """`source`, with the options that it leaves out taken from this section."""
        inherited = ReadOptions.model_fields.keys() - source.model_fields_set
        return source.model_copy(update={key: getattr(self, key) for key in inherited})
