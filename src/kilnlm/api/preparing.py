"""`prepare`: tokenise, and describe the data."""

from typing import Any

from kilnlm.api.inputs import Recipe, anchored, as_config, find_tokenizer, open_data, survey_data
from kilnlm.planning.choices import Choices
from kilnlm.runtime import console


def prepare(config: Recipe = None, /, **keys: Any) -> dict[str, Any]:
    """Tokenise all the data into the cache, and return what `kilnlm prepare --json` prints."""
    whole = anchored(as_config(config, keys | {"data.stream": False}))
    choices = Choices(whole.given())
    tokenizer = find_tokenizer(choices, survey_data(whole))
    for line in choices.lines():
        console.say(line)
    if tokenizer is None:
        choices.fill("model.vocab_size", 2**31, "ids can be described without a model")
    with open_data(choices, tokenizer) as corpus:
        return corpus.check(whole.train.seq_len or 256)
