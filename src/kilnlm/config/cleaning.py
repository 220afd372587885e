"""The `clean` section: the stages of `kilnlm clean`. It is no part of a run's config."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationError

from kilnlm.config.keys import explain_validation_error
from kilnlm.config.values import Count, FractionUpToOne, PathText, Section, Whole, parse_comma_list

MaskKind = Literal["email", "ip", "key"]
MIN_NGRAM_WORDS = 8
"""A shorter run of words recurs by chance."""
_MAX_MINHASH_SIZE = 128


def _parse_mask_kinds(value: Any) -> Any:
    if str(value).lower() in ("true", "all"):
        return list(get_args(MaskKind))
    return [] if str(value).lower() in ("false", "none") else parse_comma_list(value)


def _as_path_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class CleanConfig(Section):
    main_content: bool = True
    """Extract only the main text of a web page, without its navigation, sidebars and footer."""
    max_document_bytes: Count = 200_000_000
    """The largest web page, PDF, EPUB or DOCX file to extract."""
    max_document_seconds: Count = 120
    """How long the extraction of one document may take."""
    max_archive_depth: Annotated[Count, Field(le=16)] = 4
    """How deep archives may lie within archives."""
    max_compression_ratio: Count = 200
    """An archive may hold this many times its own size, or `max_document_bytes` if that is more."""
    repeated_lines: Whole = 10
    """Boilerplate removal: a line is repeated if this many documents have it, not counting near duplicates.
    0 turns it off."""
    languages: Annotated[list[str], BeforeValidator(parse_comma_list)] = Field(default=[])
    """The languages to keep, as ISO 639 codes such as `de,en`; `--languages` for short. By default all."""
    code: bool = True
    """Keep source code, whatever `languages` says."""
    quality: bool = True
    """The quality filters."""
    min_bytes: Whole = 60
    """The least text of a document, in UTF-8."""
    min_letters: FractionUpToOne = 0.3
    """The least fraction of prose, by its letters and digits, that is words and not numbers."""
    min_stop_words: FractionUpToOne = 0.06
    """The least fraction of stop words (the, of, and, ...) in English prose of 50 words or more."""
    max_short_lines: FractionUpToOne = 0.8
    """The greatest fraction of a text in short lines that are no sentences, as in a menu."""
    max_garbled: FractionUpToOne = 0.02
    """The greatest fraction of characters that a wrong encoding has spoilt."""
    repetition: bool = True
    """The repetition filters."""
    max_duplicate_lines: FractionUpToOne = 0.5
    """The greatest fraction of a text in lines that repeat an earlier line of it."""
    max_top_ngram: FractionUpToOne = 0.3
    """The greatest fraction of a text that its most frequent 2-, 3- or 4-gram covers."""
    max_duplicate_ngrams: FractionUpToOne = 0.6
    """The greatest fraction of a text's 10-grams that repeat an earlier one."""
    decontaminate: bool = True
    """Decontamination: remove documents that share an n-gram with `--val` or with `held_out`."""
    held_out: Annotated[list[PathText], BeforeValidator(_as_path_list)] = Field(default=[])
    """More files to decontaminate against, such as benchmarks. Every text field of their records counts."""
    overlap_words: Annotated[Count, Field(ge=MIN_NGRAM_WORDS)] = 20
    """The length of that n-gram, in words. A shorter held-out document counts where it occurs whole."""
    exact_duplicates: bool = True
    """Keep only the first of identical documents."""
    near_duplicates: bool = True
    """Keep only the first of documents that agree in a band of their MinHash signatures."""
    minhash_ngram: Annotated[Count, Field(le=_MAX_MINHASH_SIZE)] = 5
    """The length of MinHash's shingles, in words."""
    minhash_bands: Annotated[Count, Field(le=_MAX_MINHASH_SIZE)] = 14
    """More bands find copies that are less alike."""
    minhash_rows: Annotated[Count, Field(le=_MAX_MINHASH_SIZE)] = 8
    """Hashes per band. With more, copies must be more alike."""
    mask: Annotated[list[MaskKind], BeforeValidator(_parse_mask_kinds)] = Field(default=[])
    """Personal data (PII) to replace by a placeholder: any of `email,ip,key`, or with no value all three."""

    @classmethod
    def of(cls, keys: dict[str, Any]) -> "CleanConfig":
        """From dotted keys. A null leaves a key at its default."""
        values = {key.removeprefix("clean."): value for key, value in keys.items() if value is not None}
        try:
            return cls(**values)
        except ValidationError as error:
            raise explain_validation_error(error, clean_keys(), within="clean") from None


def clean_keys() -> list[str]:
    return [f"clean.{name}" for name in CleanConfig.model_fields]
