"""What `kilnlm prepare` prints for people."""

from typing import Any

from kilnlm.runtime import console

_MAX_SAMPLE_CHARS = 400
_MAX_SPANS = 4
_LEARNT = "\u00ab{}\u00bb"
_MAX_TOKENIZED_SAMPLES = 4
_TOKEN_BOUNDARY = "\u00b7"


def describe(check: dict[str, Any]) -> str:
    """The figures of the data check, then each source's if there are several, then some decoded sequences."""
    lines = [f"{label:<18}{text}" for label, text in _collect_figures(check).items()]
    if len(check["sources"]) > 1:
        lines.append("")
        lines += [_format_source(source) for source in check["sources"]]
    for source in check["sources"][:_MAX_TOKENIZED_SAMPLES]:
        if source["text_sample"] and source["text_sample"]["pieces"]:
            lines += ["", *_format_tokenized_sample(source)]
    for sample in check["samples"]:
        lines.append("")
        lines += _format_sample(sample)
    return console.printable("\n".join(lines))


def _collect_figures(check: dict[str, Any]) -> dict[str, str]:
    """By label. What is unknown, such as the size of the text behind a token file, is left out."""
    figures = {}
    if check["documents"] is not None:
        figures["Documents"] = _format_count(check["documents"])
    if check["bytes"]:
        figures["Text"] = console.format_bytes(check["bytes"])
    figures["Tokens"] = _format_tokens(check)
    if check["bytes_per_token"]:
        figures["Bytes per token"] = f"{check['bytes_per_token']:.2f}"
        if len(check["sources"]) == 1:
            figures["Bytes per token"] += _format_scripts(check["sources"][0])
    if vocabulary := check["vocabulary"]:
        used, size = vocabulary["used"], vocabulary["size"]
        figures["Vocabulary"] = f"{used:,} of {size:,} ids are in use ({used / size:.0%})"
    if check["lengths"]:
        quantiles = [f"{name} {tokens:,.0f}" for name, tokens in check["lengths"].items()]
        figures["Document tokens"] = ", ".join(quantiles)
    figures["Sequences"] = _format_sequences(check)
    skips = [f"{count:,} {reason}" for reason, count in check["skipped"].items()]
    figures["Skipped records"] = ", ".join(skips) or "none"
    if check["duplicates"] is not None:
        figures["Duplicates"] = _format_count(check["duplicates"], " (drop them with --data.drop_duplicates)")
    if check["validation_in_training"] is not None:
        figures["Contamination"] = _format_count(
            check["validation_in_training"],
            " validation documents are also in the training data, which flatters the loss",
        )
    figures["Digest"] = check["digest"]
    return figures


def _format_count(count: int, remark: str = "") -> str:
    return f"{count:,}{remark}" if count else "none"


def _format_tokens(check: dict[str, Any]) -> str:
    split = f"{check['train_tokens']:,} for training, {check['validation_tokens']:,} for validation"
    text = f"{check['tokens']:,} ({split})"
    return text if check["complete"] else f"{text} so far"


def _format_sequences(check: dict[str, Any]) -> str:
    text = f"{check['rows']:,} of {check['seq_len']:,} tokens ({check['layout']}); "
    if check["cut_rows"]:
        text += f"{check['cut_rows']:,} truncated, "
    if check["padding"]:
        text += f"{check['padding']:.1%} padding, "
    return f"{text}{check['unused_tokens']:,} tokens unused"


def _format_source(source: dict[str, Any]) -> str:
    figures = []
    if source["documents"] is not None:
        figures.append(f"documents: {source['documents']:,}")
    figures.append(f"tokens: {source['tokens']:,}")
    if source["bytes_per_token"]:
        figures.append(f"bytes per token: {source['bytes_per_token']:.2f}{_format_scripts(source)}")
    if "weight" in source:
        figures.append(f"weight: {source['weight']:.1%}")
    return f"{source['name']} ({source['role']})  {', '.join(figures)}"


def _format_scripts(source: dict[str, Any]) -> str:
    scripts = source["text_sample"]["scripts"] if source["text_sample"] else {}
    figures = [
        f"{name} {fit['bytes_per_token']:.2f} in {fit['fraction']:.0%}" for name, fit in scripts.items()
    ]
    return f" ({', '.join(figures)} of a sample)" if figures else ""


def _format_tokenized_sample(source: dict[str, Any]) -> list[str]:
    pieces = [text + (f"({count})" if count > 1 else "") for text, count in source["text_sample"]["pieces"]]
    heading = (
        f"Tokens of {source['name']}, with {_TOKEN_BOUNDARY} between them, and (n) where n make one piece:"
    )
    return [heading, "  | " + _TOKEN_BOUNDARY.join(pieces).replace("\n", "\\n")]


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_SAMPLE_CHARS else f"{text[:_MAX_SAMPLE_CHARS]} ..."


def _without_middle(text: str) -> str:
    """Its ends show where the loss starts and stops."""
    end = _MAX_SAMPLE_CHARS // 4
    return text if len(text) <= 3 * end else f"{text[:end]} ... {text[-end:]}"


def _format_sample(sample: dict[str, Any]) -> list[str]:
    text = _shortened(sample["text"])
    heading = f"A sequence of {sample['source']}, with {sample['counted_targets']:,} targets in the loss:"
    if spans := sample.get("spans"):
        shown = [
            _LEARNT.format(_without_middle(span["text"])) if span["learnt"] else _without_middle(span["text"])
            for span in spans[:_MAX_SPANS]
        ]
        text = "".join(shown) + (" ..." if len(spans) > _MAX_SPANS else "")
        heading = f"{heading[:-1]}, marked {_LEARNT.format('so')}:"
    return [heading, *(f"  | {line}" for line in text.split("\n"))]
