"""The data check, for people."""

from typing import Any

from kilnlm.runtime import console

_SAMPLE_CHARS = 400


def describe(check: dict[str, Any]) -> str:
    facts = {
        "Documents": _number(check["documents"]),
        "Text": check["bytes"] and console.size(check["bytes"]),
        "Tokens": f"{check['tokens']:,} ({check['train_tokens']:,} for training, "
        f"{check['validation_tokens']:,} for validation){'' if check['complete'] else ' so far'}",
        "Bytes a token": check["bytes_per_token"] and f"{check['bytes_per_token']:.2f}",
        "Document tokens": ", ".join(
            f"{name} {value:,.0f}" for name, value in (check["lengths"] or {}).items()
        ),
        "Rows": f"{check['rows']:,} of {check['seq_len']:,} tokens ({check['layout']}); "
        + (f"{check['cut_rows']:,} cut, " if check["cut_rows"] else "")
        + f"{check['unused_tokens']:,} tokens unused",
        "Skipped": ", ".join(f"{count:,} {reason}" for reason, count in check["skipped"].items()) or "none",
        "Duplicates": _number(check["duplicates"], " (drop them with --data.drop_duplicates)"),
        "Also in training": _number(
            check["validation_in_training"], " validation documents, which flatters the loss"
        ),
        "Digest": check["digest"],
    }
    lines = [f"{label:<18}{value}" for label, value in facts.items() if value]
    if len(check["sources"]) > 1:
        lines += ["", *map(_source, check["sources"])]
    for sample in check["samples"]:
        text = sample["text"][:_SAMPLE_CHARS] + " ..." * (len(sample["text"]) > _SAMPLE_CHARS)
        lines += ["", f"A row of {sample['source']}, with {sample['counted_targets']:,} counted targets:"]
        lines += [f"  | {line}" for line in text.split("\n")]
    return console.printable("\n".join(lines))


def _number(value: int | None, advice: str = "") -> str | None:
    return None if value is None else f"{value:,}{advice}" if value else "none"


def _source(source: dict[str, Any]) -> str:
    facts = [f"documents: {source['documents']:,}"] if source["documents"] is not None else []
    facts.append(f"tokens: {source['tokens']:,}")
    if "weight" in source:
        facts.append(f"weight: {source['weight']:.1%}")
    return f"{source['name']} ({source['role']})  {', '.join(facts)}"
