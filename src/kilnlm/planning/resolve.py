"""The one order of derivation: from what the user gave to a frozen config with every derived key set.

`train`, `resume`, `train --from` and `plan` all come through `resolve`. They differ in what is set at the start, and
a rule keeps a value that is set. A resume starts from its stored config, which leaves open only the hardware
keys, and those only when the hardware has changed.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kilnlm.config.resolved import Resolution, ResolvedConfig
from kilnlm.config.schema import Config
from kilnlm.models.built_in import full_softmax_cost, training_flops_per_token
from kilnlm.models.protocol import count_parameters
from kilnlm.planning.branching import branch_config
from kilnlm.planning.data_probe import DataProbe
from kilnlm.planning.draft import Draft
from kilnlm.planning.estimates.speed import measure_speed
from kilnlm.planning.machine import Machine
from kilnlm.planning.resuming import resumed_config
from kilnlm.planning.rules import (
    conversations,
    hardware,
    hyperparameters,
    model_size,
    precision,
    run_length,
    validation,
    vocabulary,
)
from kilnlm.planning.rules.budget import Budget
from kilnlm.planning.stored_run import StoredRun
from kilnlm.planning.unused_keys import note_unused_keys
from kilnlm.runtime import clock
from kilnlm.runtime.accelerators.gpu_specs import Rating
from kilnlm.runtime.distributed import World


def resolve(
    given: Config,
    machine: Machine,
    probe: DataProbe,
    world: World,
    stored: StoredRun | None = None,
    elapsed: Callable[[], float] = clock.elapsed,
) -> Resolution:
    """Every rank calls this, and all get rank 0's config. `elapsed` is how much of a budget is gone."""
    # 1. What is set already: by the user, and by the run that this one resumes or branches from.
    draft = Draft(world.on_rank_zero(partial(_starting_config, given, machine, stored)))
    config = draft.config
    is_new_run = stored is None
    survey = probe.survey(config)
    if config.branch_from and is_new_run and survey and survey.has_conversations:
        conversations.adapt_branch(draft, given, survey)

    # 2. What a time budget buys on this machine.
    threads = hardware.choose_threads(draft, machine)
    hardware.choose_gemm(draft, machine)
    budget = None
    if config.budget:
        speed = world.on_rank_zero(partial(measure_speed, machine, config, threads))
        compile_seconds = world.on_rank_zero(partial(hardware.budget_compile_seconds, draft, machine))
        speed = replace(speed, is_compiled=compile_seconds > 0)
        budget = Budget(config.budget, speed, world.on_rank_zero(elapsed), compile_seconds)

    # 3. The tokenizer and the vocabulary. With those, the data can be tokenized and counted.
    vocab_size = vocabulary.choose_vocabulary(draft, probe, survey, budget, is_new_run=is_new_run)
    corpus_size = probe.measure(config, vocab_size)
    draft.choose("data.layout", corpus_size.layout, "rows for data with labels, else packed")
    if budget:
        budget = budget.after(world.on_rank_zero(elapsed))
        if is_new_run:
            budget.refuse_if_spent()

    # 4. The model and its context, sized for the tokens that it will see.
    if budget:
        tokens = budget.choose_width(draft, corpus_size, vocab_size)
    else:
        tokens = run_length.expected_tokens(draft, corpus_size)
    model = model_size.choose_model(draft, tokens)
    seq_len = model_size.choose_seq_len(draft, model, corpus_size, tokens)
    samples = hyperparameters.choose_softmax(draft, model, tokens, seq_len, is_new_run=is_new_run)
    if budget:
        flops_per_token = training_flops_per_token(model, seq_len, samples)
        tokens = budget.affordable_tokens(draft, model.width, flops_per_token, corpus_size)

    # 5. The batch, the steps, and the optimizer's settings for them.
    length = run_length.choose_batch_and_steps(
        draft, tokens, seq_len, probe.sequences_per_epoch(config, seq_len), corpus_size
    )
    if config.branch_from and is_new_run and given.train.context_warmup is None and not config.data.chat_loss:
        hyperparameters.continue_seq_len_warmup(draft, probe.sampler(config, seq_len), length)
    hyperparameters.choose_optimizer(draft, model, length, machine.device_type, is_new_run=is_new_run)

    # 6. Evaluation and the export.
    scoring_cost = full_softmax_cost(model, seq_len, samples)
    validation_tokens = validation.choose_evaluation(draft, probe, length, scoring_cost)

    # 7. The hardware keys, which never change what a step sees.
    precision.choose_precision(draft, machine, model.width, length)
    hardware.choose_hardware(draft, machine, model, length)
    hardware.choose_micro_batch(draft, machine, model, stored)

    resolved, choices = world.on_rank_zero(lambda: (ResolvedConfig.of(config), draft.choices))
    if is_new_run:
        note_unused_keys(given, resolved)
    return Resolution(
        config=resolved,
        given=given.given(),
        choices=choices,
        hardware=machine.describe(),
        parameters=count_parameters(model),
        expected_steps=length.steps,
        sequences_per_epoch=length.sequences_per_epoch,
        validation_tokens=validation_tokens,
        rating=_rating(machine, stored),
    )


def _rating(machine: Machine, stored: StoredRun | None) -> Rating | None:
    """A run keeps its rating while it keeps its hardware, so that its MFU can be compared across resumes."""
    if stored and stored.record.rating and stored.record.hardware == machine.describe():
        return stored.record.rating
    return machine.rating


def _starting_config(given: Config, machine: Machine, stored: StoredRun | None) -> Config:
    if stored:
        return resumed_config(given, stored, machine.describe())
    if given.branch_from:
        return branch_config(given, given.branch_from)
    return given
