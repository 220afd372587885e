"""`prepare`: tokenize the data into the cache, and describe it."""

from contextlib import ExitStack
from typing import Any

from kilnlm.api.arguments import Recipe, parse_config
from kilnlm.config.yaml_files import as_yaml
from kilnlm.planning.data_probe import CountedData
from kilnlm.planning.draft import Draft
from kilnlm.planning.rules import architecture, vocabulary
from kilnlm.planning.rules.budget import Budget
from kilnlm.runtime import console
from kilnlm.runtime.launch import find_placement, follow_launcher, launch

_DEFAULT_SEQ_LEN = 256
_ANY_VOCAB_SIZE = 2**31  # token ids can be described without a model


def prepare(config: Recipe = None, /, **keys: Any) -> dict[str, Any]:
    """Tokenize all the data into the cache, and return what `kilnlm prepare --json` prints."""
    given = parse_config(config, keys | {"data.stream": False})
    follow_launcher()
    if this_rank := find_placement():
        console.mute(this_rank.rank > 0)
    elif given.devices and given.devices > 1:
        launch(
            "prepare", given.devices, as_yaml(given.given())
        )  # the ranks share the files, and fill the cache

    # The rules that `resolve` applies up to the vocabulary. They need no torch, unless there is a budget.
    draft = Draft(given)
    with ExitStack() as files:
        data = CountedData(files, fallback_vocab_size=_ANY_VOCAB_SIZE)
        survey = data.survey(given)
        budget = _measure_budget(draft, given.budget) if given.budget else None
        base_vocab_size = architecture.adopt_architecture(draft)
        vocabulary.choose_tokenizer(draft, survey, budget, base_vocab_size)
        for key, choice in draft.choices.items():
            console.say(console.format_choice(key, choice.value, choice.reason))
        data.measure(draft.config, vocabulary.choose_vocab_size(draft, data, base_vocab_size))
        return data.corpus.check(given.train.seq_len or _DEFAULT_SEQ_LEN)


def _measure_budget(draft: Draft, duration: str) -> Budget:
    from kilnlm.planning.estimates.speed import measure_speed
    from kilnlm.planning.machine import Machine
    from kilnlm.planning.rules.hardware import choose_threads

    machine = Machine.here(draft.config)
    return Budget(duration, measure_speed(machine, draft.config, choose_threads(draft, machine)), elapsed=0.0)
