"""The model card: what a model is, and what it was trained on, where, for how long and how well."""

import re
from pathlib import Path
from typing import Any

from kilnlm.runs.folder import RunFolder
from kilnlm.runs.loading import SavedModel
from kilnlm.runtime import console
from kilnlm.runtime.files import read_json

CARD = "README.md"


def _cell(value: Any) -> str:
    """Names come from the user's files, and must stay text in Markdown."""
    return re.sub(r"[^\w ,.:;/%+=-]|(?<!\w)_", lambda match: f"&#{ord(match[0])};", str(value))


def _training(checkpoint: Path, run: RunFolder) -> dict[str, Any]:
    state, record, config = read_json(checkpoint / "state.json"), run.record(), run.config()
    logged = [row for row in run.metrics if row.get("step", 0) <= state["step"]] or [{}]
    scored = next((row for row in reversed(logged) if row.get("val_loss") is not None), {})
    sources = [source for source in record.data.get("sources", []) if source["role"] == "train"]
    return {
        "Data": "; ".join(
            f"{source['name']}, {console.count(source['tokens'])} tokens" for source in sources
        ),
        "Started from": (origin := config.model.init_from or config.branch_from) and Path(origin).name,
        "Tokens trained on": f"{state['tokens']:,} in {state['step']:,} steps",
        "Epochs": f"{logged[-1].get('epochs', 0):.3g}",
        "Optimiser": f"{config.optim.name}, peak learning rate {config.optim.lr}, {config.optim.schedule} schedule",
        "Hardware": f"{record.hardware.get('ranks')} x {record.hardware.get('device')}, {config.train.precision}",
        "Training time": console.duration(state["seconds"]),
        "Validation loss": scored and f"{scored['val_loss']:.4f} nats a token, at step {scored['step']:,}",
        "Validation bits per byte": scored.get("val_bpb") and f"{scored['val_bpb']:.4f}",
    }


def model_card(source: SavedModel) -> str:
    if (source.folder / CARD).is_file():
        return (source.folder / CARD).read_text("utf-8", "replace")
    kind, run = source.description.get("model_type"), RunFolder(source.folder.parent.parent)
    facts = {
        "Architecture": kind,
        "Parameters": f"{sum(spec.nbytes // spec.dtype.itemsize for spec in source.weights.specs.values()):,}",
        "Context": (length := source.training.get("seq_len")) and f"{length:,} tokens",
    }
    if run.exists() and (source.folder / "state.json").exists():
        facts |= _training(source.folder, run)
    if source.needs_kilnlm:
        library, usage = "kilnlm", 'import kilnlm\n\nmodel = kilnlm.load("this/folder")'
    else:
        library = "transformers"
        usage = (
            'from transformers import pipeline\n\nprint(pipeline("text-generation", "this/folder")("Once"))'
        )
    rows = "".join(f"| {name} | {_cell(value)} |\n" for name, value in facts.items() if value)
    return (
        f"---\nlibrary_name: {library}\npipeline_tag: text-generation\ntags: [kilnlm]\n---\n\n"
        f"# A {_cell(kind)} language model\n\n"
        "A base model: it continues text, and was not tuned to follow instructions or to be safe.\n\n"
        f"| | |\n|---|---|\n{rows}\n```python\n{usage}\n```\n"
    )
