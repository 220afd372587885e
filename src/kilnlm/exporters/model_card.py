"""The model card: what a model is, and what it was trained on, where, for how long and how well."""

import math
import re
from contextlib import suppress
from pathlib import Path

from kilnlm.config.schema import CUSTOM
from kilnlm.runs.checkpoints import STATE, Checkpoint
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

MODEL_CARD_FILE = "README.md"

_TEMPLATE = """\
---
library_name: {library}
pipeline_tag: text-generation
tags: [kilnlm]
---

# A {model_type} language model

{purpose}

| | |
|---|---|
{table_rows}

```python
{usage}
```
"""
_BASE_MODEL = "A base model: it continues text, and was not tuned to follow instructions or to be safe."
_CHAT_MODEL = (
    "Its tokenizer has a chat template. kilnlm did not tune it to follow instructions or to be safe."
)
_TUNED_MODEL = "A chat model: it was trained on conversations. It was not tuned to be safe."
_CHAT_USAGE = (
    'from transformers import pipeline\n\nchat = pipeline("text-generation", "this/folder")\n'
    'print(chat([{"role": "user", "content": "Hello"}]))'
)
_USAGE = {
    "kilnlm": 'import kilnlm\n\nmodel = kilnlm.load("this/folder")',
    "transformers": 'from transformers import pipeline\n\nprint(pipeline("text-generation", "this/folder")("Once"))',
}
# Any character but letters, digits and harmless punctuation; and an underscore that could open emphasis.
_MARKDOWN_SYNTAX = re.compile(r"[^\w ,.:;/%+=-]|(?<!\w)_")


def make_model_card(source: SavedModel) -> str:
    """The source's own card, if it has one."""
    if (source.folder / MODEL_CARD_FILE).is_file():
        return (source.folder / MODEL_CARD_FILE).read_text("utf-8", "replace")

    model_type = str(source.config_json.get("model_type"))
    parameters = sum(math.prod(spec.shape) for spec in source.weights.specs.values())
    facts = {"Architecture": model_type, "Parameters": f"{parameters:,}"}
    if source.training.get("seq_len"):
        facts["Context length"] = f"{source.training['seq_len']:,} tokens"
    run = RunFolder(source.folder.parent.parent)  # a checkpoint lies at RUN/checkpoints/step-N
    if run.exists() and (source.folder / STATE).exists():
        with suppress(UserError):  # a damaged run.json or log costs these rows, and never the export
            facts |= _describe_training(Checkpoint(source.folder), run)

    library = "kilnlm" if source.needs_kilnlm else "transformers"
    rows = [f"| {name} | {_escape_markdown(value)} |" for name, value in facts.items() if value]
    return _TEMPLATE.format(
        library=library,
        purpose=_describe_purpose(source),
        model_type=_escape_markdown(model_type),
        table_rows="\n".join(rows),
        usage=_CHAT_USAGE
        if source.training.get("chat_loss") and not source.needs_kilnlm
        else _USAGE[library],
    )


def _describe_purpose(source: SavedModel) -> str:
    if source.training.get("chat_loss"):
        return _TUNED_MODEL
    return _CHAT_MODEL if source.tokenizer and source.tokenizer.chat_templates else _BASE_MODEL


def _describe_training(checkpoint: Checkpoint, run: RunFolder) -> dict[str, str]:
    """The run up to this checkpoint. A fact that does not apply is empty or absent."""
    state = checkpoint.state()
    record = run.record()
    config = run.config()
    optim = config.optim
    metrics = [row for row in run.metrics if row.get("step", 0) <= state["step"]]
    epochs = metrics[-1].get("epochs", 0) if metrics else 0
    sources = [source for source in record.data.get("sources", []) if source["role"] == "train"]
    origin = config.model.init_from or config.branch_from
    peak_lr = f"peak learning rate {optim.lr}, " if optim.lr and optim.name != CUSTOM else ""
    facts = {
        "Data": "; ".join(
            f"{source['name']}, {console.format_count(source['tokens'])} tokens" for source in sources
        ),
        "Started from": Path(origin).name if origin else "",
        "Tokens trained on": f"{state['tokens']:,} in {state['step']:,} steps",
        "Epochs": f"{epochs:.3g}",
        "Optimizer": f"{optim.name}, {peak_lr}{optim.schedule} schedule",
        "Hardware": f"{record.hardware.get('ranks')} x {record.hardware.get('device')}, {config.train.precision}",
        "Training time": console.format_duration(state["seconds"]),
    }
    evaluations = [row for row in metrics if row.get("val_loss") is not None]
    if evaluations:
        latest = evaluations[-1]
        facts["Validation loss"] = f"{latest['val_loss']:.4f} nats per token, at step {latest['step']:,}"
        if latest.get("val_bpb"):
            facts["Validation bits per byte"] = f"{latest['val_bpb']:.4f}"
    return facts


def _escape_markdown(text: str) -> str:
    """Names come from the user's files, and must stay text."""
    return _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", text)
