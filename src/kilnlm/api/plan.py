"""`plan`: what a run would be, without training it."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kilnlm.api.inputs import Recipe, anchored, as_config, find_tokenizer, open_data, survey_data
from kilnlm.config.schema import Config
from kilnlm.config.values import parse_count, seconds
from kilnlm.config.yaml_files import is_built_in, read_keys
from kilnlm.data.corpus import Survey
from kilnlm.data.readers import is_hub_source
from kilnlm.models.build import count_parameters
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning import budget, forecast, memory, sizes
from kilnlm.planning.architecture import adopt_architecture
from kilnlm.planning.choices import Choices
from kilnlm.planning.derive import derive, derive_model, derive_schedule
from kilnlm.planning.hardware import Machine
from kilnlm.planning.speed import Speed, measure_here
from kilnlm.runtime import clock, console
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.loading import is_at_hand
from kilnlm.training.budget_pace import MOST_EPOCHS

_TOKENISED_BYTES = 200e6  # more text than this is estimated, and not read
_ASSUMED_VOCABULARY = 32_000
_ASSUMED_TOKENS = 10**9


def _survey(config: Config, from_a_file: bool) -> Survey | None:
    """A recipe may be planned far from its data."""
    if not config.data.train or any(
        is_hub_source(one.path) for one in (*config.data.train, *config.data.val)
    ):
        return None
    try:
        return survey_data(config)
    except UserError as error:
        if not from_a_file:
            raise
        console.say(f"Planning without the data: {error}")
        return None


def _choose_vocabulary(choices: Choices, found: Survey | None, offline: bool) -> None:
    if found is None or found.needs_tokenizer:
        tokens = budget.rough_tokens(choices) if choices["budget"] else choices["train.tokens"]
        sizes.choose_tokenizer(choices, found.text_bytes if found else None, tokens)
    spec, size = choices["tokenizer"] or "byt5", None
    if spec.startswith("bpe:") and spec[4:].replace("_", "").isdigit():
        size = parse_count(spec[4:])
    elif not choices["model.vocab_size"] and (not offline or is_at_hand(spec)):
        try:
            size = load_tokenizer(spec).vocab_size
        except UserError as error:
            if is_at_hand(spec):
                raise
            console.warn(str(error))
    sizes.choose_vocabulary(choices, size)
    choices.fill("model.vocab_size", _ASSUMED_VOCABULARY, f"assumed, as {spec} is not at hand")
    sizes.check_vocabulary(choices, size or 0)


def _unread(
    choices: Choices, found: Survey | None, machine: Machine
) -> tuple[LanguageModel, int | None, int | None]:
    """The model, the steps and the rows of an epoch, for data that is absent or too large to read now."""
    supply = found.text_bytes // sizes.BYTES_PER_TOKEN if found and found.text_bytes else None
    open_ended = supply is None and not any(choices[key] for key in ("train.steps", "train.tokens", "budget"))
    if open_ended and not (
        choices["model.hidden_size"] or choices["model.arch"] not in (None, "llama", "qwen3")
    ):
        raise UserError(
            "Nothing sets the size of the run. Give local --data, --train.tokens, --budget or a recipe."
        )
    model, tokens = derive_model(
        choices, sizes.Supply(_ASSUMED_TOKENS if open_ended else supply, exact=False)
    )
    rows = (found and found.rows) or (
        supply and max(supply // choices["train.seq_len"], choices["train.batch_size"] or 1)
    )
    if choices["data.layout"] == "rows":
        rows = choices["data.max_rows"] or rows
    steps = derive_schedule(choices, model, tokens, rows or None, machine)
    sizes.choose_evaluation(choices, steps, choices["eval.max_tokens"])
    return model, None if open_ended and not rows else steps, rows or None


def plan(config: Recipe = None, /, *, gpu: str | None = None, **keys: Any) -> dict[str, Any]:
    """Return what `kilnlm plan --json` prints. With `gpu`, an estimate for `devices` of that kind."""
    clock.start()
    wanted = anchored(as_config(config, keys))
    if wanted.branch_from:
        raise UserError("plan takes no --from. Plan with the run's config.yaml and the new length.")
    theirs = read_keys(config) if isinstance(config, str | Path) else {}
    found = _survey(
        wanted, from_a_file=bool(theirs) and not {"data", "data.train", "data_path"} & keys.keys()
    )
    choices = Choices(wanted.given())
    if gpu:
        machine = Machine.named(gpu, wanted.devices or 1)
        speed = Speed.rated(machine)
    else:
        machine, speed = measure_here(choices)
    starting = clock.elapsed()
    choices.speed, choices.elapsed = speed, starting
    adopt_architecture(choices)

    cache_bytes, read = 0, bool(found and (found.in_place or (found.text_bytes or 0) < _TOKENISED_BYTES))
    with ExitStack() as stack:
        if found and read:
            choices.keys["data.stream"] = False
            tokenizer = find_tokenizer(choices, found)
            corpus = stack.enter_context(open_data(choices, tokenizer))
            derived = derive(choices, corpus, tokenizer, found.text_bytes, machine)
            model, rows = derived.model, derived.sampler.sequences_per_epoch
            steps: int | None = derived.steps
            held_out = sum(map(len, derived.held_out.values())) * choices["train.seq_len"]
        else:
            _choose_vocabulary(
                choices, found, offline=is_built_in(config) and wanted.tokenizer == theirs["tokenizer"]
            )
            model, steps, rows = _unread(choices, found, machine)
            held_out, text_bytes = choices["eval.max_tokens"], (found and found.text_bytes) or 0
            cache_bytes = text_bytes // sizes.BYTES_PER_TOKEN * (2 if model.vocab_size <= 2**16 else 4)
            starting += 0 if wanted.data.stream else text_bytes / budget.TOKENISING_BYTES_A_SECOND
    micro = memory.fitting_micro_batch(model, choices.config(), machine)
    choices.fill("train.micro_batch_size", micro, "the most that fits and gains speed")
    resolved = choices.config()

    duration, probed = seconds(resolved.budget) if resolved.budget else None, False
    ends_early = steps and rows and steps * choices["train.batch_size"] >= MOST_EPOCHS * rows
    if steps and (duration is None or ends_early) and (found or gpu):
        training, a_token, probed = forecast.training_seconds(
            model, resolved, machine, speed, steps, here=read and not gpu
        )
        duration = starting + forecast.command_seconds(model, resolved, steps, training, a_token, held_out)
    batch = choices["train.batch_size"]
    step_tokens, peak = batch * choices["train.seq_len"], memory.peak_bytes(model, resolved, machine, micro)
    room = machine.memory if gpu or machine.type == "cuda" else 0.92 * machine.memory  # the system's share
    result = {
        "parameters": count_parameters(model),
        "steps": steps,
        "tokens_per_step": step_tokens,
        "tokens": steps and steps * step_tokens,
        "epochs": resolved.train.epochs or (steps * batch / rows if steps and rows else None),
        "peak_memory_bytes": peak,
        "disk_bytes": forecast.disk_bytes(model, resolved, steps, duration) + cache_bytes,
        "seconds": duration,
        "fits": peak <= room,
        "estimate": not probed,
        "hardware": f"{machine.ranks} x {machine.device}",
        "chosen": {key: {"value": choices.keys[key], "reason": why} for key, why in choices.reasons.items()},
    }
    return result | {"warnings": forecast.warnings(model, resolved, machine, result, room)}
