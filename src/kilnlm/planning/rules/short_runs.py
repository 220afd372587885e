"""The methods that were tuned on short runs of our Llama under Muon, and how they fade as a run grows.

docs/performance.md has what each gains.
"""

import math

from kilnlm.config.schema import Config
from kilnlm.data.sampling.candidates import candidate_count, scored_ids
from kilnlm.models.registry import architecture
from kilnlm.planning.draft import Draft, round_significant
from kilnlm.planning.rules.scaling import PowerLaw
from kilnlm.runtime.arithmetic import round_up

# The methods have their full strength up to the longest runs that were measured, and none from the second figure on.
_FULL_STRENGTH_TOKENS = 1e7
_NO_STRENGTH_TOKENS = 5e8

_LR_BY_EPOCHS = PowerLaw(1, -1 / 3)
_MIN_REPEAT_FACTOR = 0.55

_EMA_FRACTION = 0.08
_MAX_EMA_FRACTION = 0.12  # a longer average would still hold weights from the run's start
_DECAY_POWER_WITH_EMA = 0.5
_MAX_BIGRAM_TOKENS = 2e6
_BIGRAM_TOKENS_PER_RUN_TOKEN = 4
_SEQ_LEN_WARMUP_TOKENS = 1e6
_MAX_SEQ_LEN_WARMUP = 0.5

# The sampled softmax. A longer run can tell finer errors in the gradient, so it draws more ids and must save more.
_MIN_SAMPLES = 512
_SAMPLES_BY_TOKENS = PowerLaw(1e6, 0.3)
_SAMPLES_MULTIPLE = 64
_MIN_FLOPS_SAVED_IN_SHORT_RUN = 0.15
_MIN_FLOPS_SAVED_IN_LONG_RUN = 0.5


def strength(tokens: float) -> float:
    """From 1 down to 0, in a straight line over the logarithm of the run's tokens."""
    faded = math.log(max(tokens, 1) / _FULL_STRENGTH_TOKENS) / math.log(
        _NO_STRENGTH_TOKENS / _FULL_STRENGTH_TOKENS
    )
    return min(1.0, max(0.0, 1 - faded))


def faded(short_run_value: float, long_run_value: float, tokens: float) -> float:
    return long_run_value + strength(tokens) * (short_run_value - long_run_value)


def is_tuned(config: Config) -> bool:
    """Whether this is the set-up that the defaults were tuned on."""
    is_llama = architecture(config.model.arch).is_llama
    return config.optim.name == "muon" and is_llama and not config.model.init_from


def may_turn_on(draft: Draft, key: str) -> bool:
    """A branch keeps its origin's methods, and so does a run from a `config.yaml` that is older than the key."""
    is_stored = draft.is_set("format_version") and draft.is_set("train.micro_batch_size")
    is_older = is_stored and not draft.is_named(key)
    return is_tuned(draft.config) and not draft.config.branch_from and not is_older


def repeat_factor(config: Config, tokens: float, epochs: float) -> float:
    """On repeated data, a run from the induction initialisation does best with lower rates and a longer EMA."""
    if not config.train.induction_init or epochs <= 1:
        return 1.0
    return faded(max(_MIN_REPEAT_FACTOR, _LR_BY_EPOCHS(epochs)), 1, tokens)


def softmax_samples(draft: Draft, tokens: float, vocab_size: int, seq_len: int, head_fraction: float) -> int:
    """`train.sampled_softmax` of a new run, as given or by the rule. The whole head has that fraction of the FLOPs."""
    if draft.config.train.sampled_softmax is not None or not may_turn_on(draft, "train.sampled_softmax"):
        return draft.config.train.sampled_softmax or 0
    samples = round_up(int(_MIN_SAMPLES * max(1, _SAMPLES_BY_TOKENS(tokens))), _SAMPLES_MULTIPLE)
    saved = head_fraction * (1 - scored_ids(vocab_size, seq_len, samples) / vocab_size)
    pays = saved >= faded(_MIN_FLOPS_SAVED_IN_SHORT_RUN, _MIN_FLOPS_SAVED_IN_LONG_RUN, tokens)
    return samples if pays and candidate_count(samples, seq_len) < vocab_size else 0


def choose_short_run_methods(draft: Draft, tokens: int, epochs: float, suits_induction: bool) -> None:
    config = draft.config
    # An older config has null for the methods that its run did without, under the narrower rules of its time.
    if (
        not strength(tokens)
        or config.optim.schedule != "wsd"
        or not may_turn_on(draft, "train.induction_init")
    ):
        return
    if config.data.layout != "rows":
        _choose_initialisation(draft, tokens, suits_induction)
    ema_fraction = min(_MAX_EMA_FRACTION, _EMA_FRACTION / repeat_factor(config, tokens, epochs))
    ema_fraction = round_significant(faded(ema_fraction, 0, tokens))
    if draft.choose("optim.average", ema_fraction, "an EMA of the weights evens out small batches"):
        decay_power = round_significant(faded(_DECAY_POWER_WITH_EMA, 1, tokens))
        draft.choose("optim.decay_power", decay_power, "the EMA allows a high learning rate for longer")


def _choose_initialisation(draft: Draft, tokens: int, suits_induction: bool) -> None:
    """What the bigrams and the induction head gain shrinks by itself as the run grows, so they need no fading."""
    if not draft.shape.initializer_range:
        bigram_tokens = round_significant(min(_MAX_BIGRAM_TOKENS, _BIGRAM_TOKENS_PER_RUN_TOKEN * tokens))
        reason = "bigram initialisation of the embedding, for a short run"
        draft.choose("train.counted_tokens", int(bigram_tokens), reason)
    if suits_induction:
        draft.choose("train.induction_init", True, "a short run would end before it had learnt to copy")
    # The induction head's attention starts out local already. A reply must not be split from its prompt.
    if not (draft.config.train.induction_init or draft.config.data.chat_loss):
        fraction = round_significant(min(_MAX_SEQ_LEN_WARMUP, _SEQ_LEN_WARMUP_TOKENS / tokens))
        draft.choose("train.context_warmup", fraction, "sequence-length warm-up, for a short run")
