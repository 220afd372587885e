"""`prepare`: tokenize the data into the cache, and describe it."""

from contextlib import ExitStack
from typing import Any

from kilnlm.api.arguments import Recipe, parse_config
from kilnlm.config.yaml_files import as_yaml
from kilnlm.data.readers.listing_scope import listing_scope
from kilnlm.planning.data_probe import CountedData
from kilnlm.planning.draft import Draft
from kilnlm.planning.rules.budget import Budget
from kilnlm.planning.rules.conversations import fit_seq_len
from kilnlm.planning.rules.vocabulary import choose_vocabulary
from kilnlm.runtime import console, notices
from kilnlm.runtime.launch import find_placement, follow_launcher, launch

_DEFAULT_SEQ_LEN = 256
_ANY_VOCAB_SIZE = 2**31  # token ids can be described without a model


def prepare(config: Recipe = None, /, **keys: Any) -> dict[str, Any]:
    """Tokenize all the data into the cache, and return what `kilnlm prepare --json` prints."""
    notices.start()
    given = parse_config(config, keys | {"data.stream": False})
    follow_launcher()
    if this_rank := find_placement():
        console.mute(this_rank.rank > 0)
    elif given.devices and given.devices > 1:
        # The ranks share the files, and fill the cache.
        launch("prepare", given.devices, as_yaml(given.given()))

    # The first part of `resolve`, which needs no torch unless there is a budget.
    draft = Draft(given)
    with listing_scope(), ExitStack() as files:
        probe = CountedData(files, fallback_vocab_size=_ANY_VOCAB_SIZE)
        survey = probe.survey(given)
        budget = _measure_budget(draft, given.budget) if given.budget else None
        vocab_size = choose_vocabulary(draft, probe, survey, budget, is_new_run=True)
        if choice := draft.choices.get("tokenizer"):
            console.say(console.format_choice("tokenizer", choice.value, choice.reason))
        lengths = probe.measure(draft.config, vocab_size).conversation_lengths
        seq_len = given.train.seq_len or _DEFAULT_SEQ_LEN
        return probe.corpus.check(seq_len if lengths is None else fit_seq_len(draft, lengths, seq_len, None))


def _measure_budget(draft: Draft, duration: str) -> Budget:
    from kilnlm.planning.estimates.speed import measure_speed
    from kilnlm.planning.machine import Machine
    from kilnlm.planning.rules.hardware import choose_threads

    machine = Machine.here(draft.config)
    return Budget(duration, measure_speed(machine, draft.config, choose_threads(draft, machine)), elapsed=0.0)
