"""The `data` section: the sources, and how they are read and cut into rows."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kilnlm.config.values import CONTENT, FREE, Count, Fraction, Positive, Section, Share, Whole, comma_list


class ReadOptions(Section):
    """Set under `data` for all sources, or on one source for it alone."""

    format: Literal["text", "json", "csv"] | None = None
    """How to read files whose content misleads. Recognised by default."""
    text_field: str | None = None
    """The field or column that holds the text. Found when that is unambiguous."""
    encoding: str | None = None
    """The text files' encoding, such as `cp1252`. UTF-8, -16 and -32 are recognised."""
    separator: str | None = None
    """A line that ends a document in plain text. `<|endoftext|>` lines do by default."""
    join_articles: bool = False
    """Join WikiText-style rows into articles, each starting at a ` = Title = ` row."""
    min_chars: Whole = 0
    """Skip documents with fewer characters."""
    max_rows: Count | None = None
    """Use only the first so many documents of a source, counted after skips."""
    max_bad_fraction: Share = Field(default=0.05, json_schema_extra=FREE)
    """Stop when more than this share of a file's records cannot be read."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The width of ids in token files that do not record it."""
    hub_config: str | None = None
    """The named configuration of a Hub data set."""
    split: str | None = None
    """The split of a Hub data set or a saved `DatasetDict`."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""


class Source(ReadOptions):
    path: str
    """A file, a folder, a glob or a Hub data set."""
    name: str | None = None
    """What logs call this source."""
    weight: Positive | None = None
    """This source's share of the training tokens, relative to the other weights."""


def _sources(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else [value]
    return [{"path": os.fspath(one)} if isinstance(one, str | os.PathLike) else one for one in listed]


Sources = Annotated[list[Source], BeforeValidator(_sources)]


class DataConfig(ReadOptions):
    train: Sources = Field(default=[], json_schema_extra=CONTENT)
    """The training sources; `--data` for short."""
    val: Sources = Field(default=[], json_schema_extra=CONTENT)
    """The validation sources; `--val` for short."""
    weights: Annotated[list[Positive], BeforeValidator(comma_list)] | None = None
    """One weight a training source, such as `3,1`. Without weights each source counts by its size."""
    val_fraction: Fraction = 0.01
    """The share held out when there is no validation source. 0 holds out nothing."""
    layout: Literal["packed", "rows"] | None = None
    """`packed` joins documents and cuts full rows; `rows` gives each document one row, cut or padded.
    By default `rows` for data that carries its own labels, else `packed`."""
    marks: Literal["eos", "bos_eos", "none"] = "eos"
    """The ids that bound a document."""
    parse_special_tokens: bool = False
    """Turn special-token strings inside the text into their ids."""
    mask_documents: bool = False
    """Stop attention and restart positions at each document boundary."""
    drop_duplicates: bool = False
    """Keep only the first of a source's identical documents."""
    stream: bool = False
    """Start training after the first shard, and read no more than the run needs."""
    shuffle_window: Count = 4_000_000
    """The tokens that a stream shuffles together."""
    workers: Whole = Field(default=0, json_schema_extra=FREE)
    """Threads that tokenise. 0 uses every core."""
    cache_dir: str | None = Field(default=None, json_schema_extra=FREE)
    """Where token stores are kept: `KILNLM_CACHE`, else the platform's cache folder."""

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.train):
            raise ValueError(
                f"data.weights has {len(self.weights)} values for {len(self.train)} training sources. "
                "Give one weight for each source."
            )
        return self

    def filled(self, source: Source) -> Source:
        """`source`, with the options that it leaves out taken from this section."""
        inherited = ReadOptions.model_fields.keys() - source.model_fields_set
        return source.model_copy(update={key: getattr(self, key) for key in inherited})
