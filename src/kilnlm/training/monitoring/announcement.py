"""The few lines with which a run starts."""

from kilnlm.config.resolved import Resolution
from kilnlm.config.schema import CUSTOM
from kilnlm.models.external.hf import TransformersModel
from kilnlm.models.protocol import EXPERT_LOAD, LanguageModel
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console, notices


def announce_start(run: RunFolder, resolution: Resolution, resumed_step: int | None) -> None:
    _show_choices(resolution, is_resuming=resumed_step is not None)
    verb = "Training" if resumed_step is None else f"Resuming {run.path} from step {resumed_step}:"
    hardware = f"{resolution.hardware['ranks']} x {resolution.hardware['device']}"
    console.say(f"{verb} {console.format_count(resolution.parameters)} parameters on {hardware}.")
    if resumed_step is None and console.verbosity() != "verbose":
        console.say(f"  {_describe_model(resolution)}")
        console.say(f"  {_describe_steps(resolution)}. --verbose and the report give the reasons.")


def note_gaps_in_expert_training(model: LanguageModel, run: RunFolder) -> None:
    if not isinstance(model, TransformersModel):
        return
    if gap := model.gap_in_expert_training():
        notices.warn(f"{type(model.inner).__name__} {gap}.")
    rows = [row for row in run.metrics if row["step"]] if model.balances_experts else []
    if rows and not any(EXPERT_LOAD in row for row in rows):
        notices.warn("The run began under a release without the load-balancing loss, and goes on with it.")


def _show_choices(resolution: Resolution, is_resuming: bool) -> None:
    """Always those that overrule the user, or change a run that has begun."""
    shows_all = is_resuming or console.verbosity() == "verbose"
    shown = {
        key: choice
        for key, choice in resolution.choices.items()
        if shows_all or resolution.given.get(key) not in (None, "auto")
    }
    if shown:
        console.say("Chosen for this run:")
    for key, choice in shown.items():
        console.say(console.format_choice(key, choice.value, choice.reason))


def _describe_model(resolution: Resolution) -> str:
    config = resolution.config
    own = config.model.own
    parts = [own.get("model_type") or config.model.arch.rpartition(":")[2]]
    if own.get("num_hidden_layers") and own.get("hidden_size"):
        parts.append(f"{own['num_hidden_layers']} layers of width {own['hidden_size']}")
    is_inherited = config.model.init_from or config.branch_from
    if config.tokenizer and not is_inherited:
        parts.append(f"tokenizer {config.tokenizer}")
    parts.append(config.train.precision)
    return ", ".join(parts)


def _describe_steps(resolution: Resolution) -> str:
    train, optim = resolution.config.train, resolution.config.optim
    steps = f"{train.steps:,}" if train.steps else f"about {resolution.expected_steps:,}"
    optimizer = "your optimizer" if optim.name == CUSTOM else f"{optim.name} at lr {optim.lr:g}"
    return f"{steps} steps of {train.batch_size} x {train.seq_len} tokens, {optimizer}"
