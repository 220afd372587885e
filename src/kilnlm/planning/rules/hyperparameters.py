"""The optimizer and its schedule, as rules in the model's size, the batch and the run's length.

The small end was tuned on laptop-sized runs. The large end meets the settings that Marin published for Muon on
Llamas of 130M to 1.2B parameters (Wen et al., 2025, arXiv 2509.02046). docs/performance.md has both.
"""

import math
from pathlib import Path

from kilnlm.config.schema import CUSTOM, Config, is_chat_fine_tuning
from kilnlm.data.sampling.batch import Sampler
from kilnlm.data.sampling.candidates import scored_ids
from kilnlm.kernels import has_fused_loss
from kilnlm.models.protocol import FLOPS_PER_PARAMETER, LanguageModel, count_parameters
from kilnlm.models.registry import architecture
from kilnlm.planning.draft import Draft, round_significant
from kilnlm.planning.rules import short_runs
from kilnlm.planning.rules.run_length import RunLength
from kilnlm.planning.rules.scaling import PowerLaw
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.training.optim.schedules import ONE_CYCLE_FINAL_FRACTION
from kilnlm.training.startup.branch_state import branch_progress, branch_too_short, stored_config
from kilnlm.training.startup.induction_init import obstacle_to_induction
from kilnlm.training.state import State

_EPOCHS_WITHOUT_OVERFITTING = 1.5
_PRETRAINED_LR_FRACTION = 0.05  # of the learning rate from scratch
# Fine-tuning on conversations takes higher rates, or the markers' embeddings stay untrained and the model never stops.
# docs/chat.md has the measurements.
_CHAT_MUON_FRACTION = 0.2
_CHAT_EMBEDDING_FRACTION = 0.6
_CHAT_EMBEDDING_LR = 0.0075
_CHAT_EMBEDDING_LR_TIMES_STEPS = 0.65  # of the first epoch, where that has few
_MIN_STEPS_TO_LEARN_MARKERS = 30
_CHAT_ADAMW_FRACTION = 0.7
_CHAT_ADAMW_BY_WIDTH = PowerLaw(576, -1)  # above that width only; it meets the usual 2e-5 at 7B
_CHAT_LR_BY_EPOCHS = PowerLaw(1, -0.5)
# The warm-up is a tenth of the run, up to Llama's 2,000 steps.
_STEPS_PER_WARMUP_STEP = 10
_MAX_WARMUP_STEPS = 2000

# AdamW. The rate falls as 1 / width (muP, arXiv 2203.03466), and rises slowly with the tokens per batch.
_ADAMW_LR = 2e-3
_ADAMW_BY_WIDTH = PowerLaw(128, -1)
_ADAMW_BY_BATCH = PowerLaw(1024, 0.25)
_MAX_ADAMW_LR = 3e-3

# Muon's rate is the lowest of a law tuned on small models, a law that meets Marin's settings, and a cap.
_MUON_LR = 0.016
_SMALL_MUON_BY_WIDTH = PowerLaw(128, -0.5)
_SMALL_MUON_BY_BATCH = PowerLaw(1536, 0.33)
_LARGE_MUON_BY_PARAMETERS = PowerLaw(1.1e8, -0.55)
_LARGE_MUON_BY_BATCH = PowerLaw(5e5, 0.25)  # below that batch only
_MAX_MUON_LR = 0.02
# AdamW's rate beside Muon, for the embedding and the head.
_EMBEDDING_LR = 0.03
_EMBEDDING_BY_PARAMETERS = PowerLaw(8e5, -0.44)  # above that size only
_MOMENTUM_BELOW_PARAMETERS = {2e7: 0.9, 2e8: 0.95, math.inf: 0.98}
_LARGE_BATCH_TOKENS = 16_384
# Newton-Schulz takes the same time whatever the batch, so it would dominate a small step.
_TOKENS_PER_WIDTH_FOR_5_ITERATIONS = 32

# Weight decay
_FULL_WEIGHT_DECAY = 0.1
_FULL_WEIGHT_DECAY_STEPS = 4000
_MAX_WEIGHT_DECAY = 2.0
_DECAY_PER_REPEATED_EPOCH = 1.45  # lr x weight decay, summed over the run; tuned on Tiny Shakespeare
_MAX_DECAY_PER_STEP = 0.02

# Among fewer ids, as with bits, one matching token says little about the next.
_MIN_INDUCTION_VOCAB_SIZE = 256

# Below the gradient of one target, and above that of an id that is not one.
_EPS_TIMES_BATCH_TOKENS = 0.08
_EPS_REASON = "keeps ids that are seldom targets from drifting"

# With the induction initialisation, a short run does best with these.
_INDUCTION_EMBEDDING_LR_FRACTION = 0.6  # a higher rate wears the circuit's channels away
_INDUCTION_EMBEDDING_DECAY_FACTOR = 2  # on repeated data
_INDUCTION_MOMENTUM = 0.8
_INDUCTION_MOMENTUM_BELOW_STEPS = 400

# Lazy AdamW pays on a CPU where a step uses few of the embedding's rows.
_MAX_ROWS_USED_FOR_SPARSE_EMBEDDING = 0.4


def choose_softmax(
    draft: Draft, model: LanguageModel, tokens: float, seq_len: int, *, is_new_run: bool
) -> int:
    """Returns the ids that are drawn for each sequence, or 0 for the full softmax."""
    key = "train.sampled_softmax"
    head_fraction = FLOPS_PER_PARAMETER * model.vocab_size * model.width / model.flops_per_token(seq_len)
    if is_new_run and (
        samples := short_runs.softmax_samples(draft, tokens, model.vocab_size, seq_len, head_fraction)
    ):
        draft.choose(key, samples, f"the full softmax would take {head_fraction:.0%} of the FLOPs")
    samples = draft.config.train.sampled_softmax or 0
    if samples and not has_fused_loss(model):
        raise UserError(f"{key} is for the architectures llama, qwen3 and pmnet. Leave it out.")
    if samples >= model.vocab_size:
        raise UserError(
            f"{key} is {samples:,}, but there are only {model.vocab_size:,} ids. Lower it, or give 0."
        )
    return samples


def choose_optimizer(
    draft: Draft, model: LanguageModel, length: RunLength, device_type: str, *, is_new_run: bool
) -> None:
    config = draft.config
    obstacle = obstacle_to_induction(model)
    if is_new_run:  # where a stored config leaves these methods null, they were off, and they stay off
        suits_induction = not obstacle and model.vocab_size >= _MIN_INDUCTION_VOCAB_SIZE
        short_runs.choose_short_run_methods(draft, length.tokens, length.epochs, suits_induction)
        _choose_sparse_embedding(draft, model, length, device_type)
    if not config.branch_from:
        _refuse_idle_initialisation(config, obstacle)
        is_lr_for_muon = is_new_run and config.optim.name == "muon" and config.optim.lr
        if is_lr_for_muon and "matrix" not in model.roles().values():
            notices.warn(
                "optim.lr has no effect, as the model has no hidden matrix for Muon. "
                "Give optim.adam_lr, or optim.name adamw."
            )

    lr_scale = _PRETRAINED_LR_FRACTION if config.model.init_from else 1
    if is_chat_fine_tuning(config):
        lr_scale = _prepare_chat_fine_tuning(draft, model, length)
    if config.optim.name == "muon":
        _choose_muon(draft, model, length, lr_scale)
    elif config.optim.name == "adamw":
        _choose_adamw(draft, model.width, length.batch_tokens, lr_scale)
    _choose_schedule(draft, length.steps, needs_warmup=not short_runs.is_tuned(config))


def _prepare_chat_fine_tuning(draft: Draft, model: LanguageModel, length: RunLength) -> float:
    """Chooses the embedding's settings, and returns the main rate as a fraction of that from scratch."""
    if length.steps < _MIN_STEPS_TO_LEARN_MARKERS:
        notices.note(
            f"In {length.steps} steps, a base model may not learn to end its replies. If the report's replies run on, "
            "give more conversations, or more --train.epochs."
        )
    by_epochs = min(1, _CHAT_LR_BY_EPOCHS(length.epochs))
    if draft.config.optim.name != "muon":
        return by_epochs * _CHAT_ADAMW_FRACTION * min(1, _CHAT_ADAMW_BY_WIDTH(model.width))
    enough = max(_CHAT_EMBEDDING_LR, _CHAT_EMBEDDING_LR_TIMES_STEPS * max(1, length.epochs) / length.steps)
    adam_lr = by_epochs * min(enough, _CHAT_EMBEDDING_FRACTION * _embedding_lr(model))
    draft.choose("optim.adam_lr", round_significant(adam_lr), "high enough to learn the turn markers")
    draft.choose("optim.eps", round_significant(_EPS_TIMES_BATCH_TOKENS / length.batch_tokens), _EPS_REASON)
    return by_epochs * _CHAT_MUON_FRACTION


def _block_parameters(model: LanguageModel) -> int:
    return sum(count_parameters(block) for block in model.blocks()) or count_parameters(model)


def _embedding_lr(model: LanguageModel) -> float:
    return _EMBEDDING_LR * min(1, _EMBEDDING_BY_PARAMETERS(_block_parameters(model)))


def _refuse_idle_initialisation(config: Config, obstacle_to_induction: str | None) -> None:
    is_pretrained = bool(config.model.init_from)
    if config.train.counted_tokens and (is_pretrained or not architecture(config.model.arch).is_llama):
        raise UserError("train.counted_tokens is for a Llama or Qwen3 from scratch. Leave it out.")
    obstacle = "a model from scratch" if is_pretrained else obstacle_to_induction
    if config.train.induction_init and obstacle:
        raise UserError(f"train.induction_init needs {obstacle}. Leave it out.")


def _choose_sparse_embedding(draft: Draft, model: LanguageModel, length: RunLength, device_type: str) -> None:
    key, samples = "optim.sparse_embedding", draft.config.train.sampled_softmax
    if samples and device_type == "cpu" and short_runs.may_turn_on(draft, key):
        most_rows = length.batch_size * scored_ids(model.vocab_size, length.seq_len, samples)
        if most_rows <= _MAX_ROWS_USED_FOR_SPARSE_EMBEDDING * model.vocab_size:
            draft.choose(key, True, "a step uses few of the embedding's rows")


def _choose_adamw(draft: Draft, width: int, batch_tokens: int, lr_scale: float) -> None:
    lr = min(_MAX_ADAMW_LR, _ADAMW_LR * _ADAMW_BY_WIDTH(width) * _ADAMW_BY_BATCH(batch_tokens))
    draft.choose("optim.lr", round_significant(lr_scale * lr), "from the width and the batch")
    draft.choose("optim.betas", (0.9, 0.95), "usual for AdamW")
    draft.choose("optim.weight_decay", _FULL_WEIGHT_DECAY, "usual for AdamW")


def _choose_muon(draft: Draft, model: LanguageModel, length: RunLength, lr_scale: float) -> None:
    batch_tokens = length.batch_tokens
    parameters = _block_parameters(model)

    small_model_lr = _MUON_LR * _SMALL_MUON_BY_WIDTH(model.width) * _SMALL_MUON_BY_BATCH(batch_tokens)
    large_model_lr = (
        _MUON_LR * _LARGE_MUON_BY_PARAMETERS(parameters) * min(1, _LARGE_MUON_BY_BATCH(batch_tokens))
    )
    repeat_factor = short_runs.repeat_factor(draft.config, length.tokens, length.epochs)
    lr_scale *= repeat_factor
    lr = lr_scale * min(small_model_lr, large_model_lr, _MAX_MUON_LR)
    repeats = ", lower as the data repeats" if repeat_factor < 1 else ""
    lr = draft.choose("optim.lr", round_significant(lr), f"from the model's size and the batch{repeats}")
    adam_lr = lr_scale * _embedding_lr(model)
    momentum = next(value for limit, value in _MOMENTUM_BELOW_PARAMETERS.items() if parameters < limit)
    if draft.config.train.induction_init:
        adam_lr *= short_runs.faded(_INDUCTION_EMBEDDING_LR_FRACTION, 1, length.tokens)
        eps = short_runs.faded(_EPS_TIMES_BATCH_TOKENS / batch_tokens, draft.config.optim.eps, length.tokens)
        draft.choose("optim.eps", round_significant(eps), _EPS_REASON)
        if length.steps < _INDUCTION_MOMENTUM_BELOW_STEPS:
            draft.choose("optim.momentum", _INDUCTION_MOMENTUM, "for a run of few steps")
    adam_lr = draft.choose("optim.adam_lr", round_significant(adam_lr), f"from the model's size{repeats}")

    draft.choose("optim.momentum", momentum, "from the model's size")
    betas = (0.6, 0.995) if batch_tokens < _LARGE_BATCH_TOKENS else (0.8, 0.98)
    draft.choose("optim.betas", betas, "from the batch")
    if batch_tokens >= _TOKENS_PER_WIDTH_FOR_5_ITERATIONS * model.width:
        draft.choose("optim.ns_steps", 5, "the usual Newton-Schulz iterations")
    else:
        draft.choose("optim.ns_steps", 3, "fewer Newton-Schulz iterations, for a small batch")

    _choose_weight_decay(draft, "optim.weight_decay", lr, repeat_factor, length)
    embedding_factor = _INDUCTION_EMBEDDING_DECAY_FACTOR if draft.config.train.induction_init else 1
    _choose_weight_decay(draft, "optim.adam_weight_decay", adam_lr, repeat_factor * embedding_factor, length)


def _choose_weight_decay(draft: Draft, key: str, lr: float, factor: float, length: RunLength) -> None:
    """On repeated data, strong enough that the weights forget an epoch by the time it comes round again."""
    decay = _FULL_WEIGHT_DECAY * min(1, length.steps / _FULL_WEIGHT_DECAY_STEPS)
    reason = "from the run's length"
    repeated_epochs = length.epochs - _EPOCHS_WITHOUT_OVERFITTING
    if repeated_epochs > 0 and not draft.config.model.init_from:
        decay_per_step = min(_DECAY_PER_REPEATED_EPOCH * repeated_epochs / length.steps, _MAX_DECAY_PER_STEP)
        decay = max(decay, min(factor * decay_per_step / lr, _MAX_WEIGHT_DECAY))
        reason = "the data repeats"
    draft.choose(key, round(decay, 2), reason)


def _choose_schedule(draft: Draft, steps: int, needs_warmup: bool) -> None:
    optim = draft.config.optim
    is_one_cycle = optim.schedule == "onecycle"
    if optim.schedule == CUSTOM:
        for key in ("optim.warmup_steps", "optim.final_lr_fraction"):
            draft.choose(key, 0, "left to the schedule's function")
        return
    if optim.warmup_fraction is None:
        if needs_warmup or is_one_cycle:
            warmup = min(steps // _STEPS_PER_WARMUP_STEP, _MAX_WARMUP_STEPS)
            draft.choose("optim.warmup_steps", warmup, "from the run's length")
        else:
            draft.choose("optim.warmup_steps", 0, "Muon with the tuned initialisation needs none")
    if optim.warmup_steps and 1 < steps <= optim.warmup_steps:
        console.warn(f"The run ends after {steps} steps, within its warm-up. Lower optim.warmup_steps.")
    final_fraction = ONE_CYCLE_FINAL_FRACTION if is_one_cycle else 0.0
    draft.choose("optim.final_lr_fraction", final_fraction, "the schedule's usual end")


def continue_seq_len_warmup(draft: Draft, sampler: Sampler, length: RunLength) -> None:
    """A branch's warm-up ends at the step where its origin's would have, or else halfway through the branch."""
    assert draft.config.branch_from is not None
    origin = Checkpoint(Path(draft.config.branch_from))
    state = State.restored(origin.state())
    progress = branch_progress(draft.config, state, sampler, length.steps)
    if progress >= 1:
        raise branch_too_short(origin.path, state)
    at_the_same_step = stored_config(origin).train.context_warmup * progress / state.progress
    fraction = min(at_the_same_step, (1 + progress) / 2)
    if fraction:
        draft.override("train.context_warmup", fraction, "ends where the origin's warm-up would have")
