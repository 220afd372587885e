"""`prepare`: tokenise, and describe the data."""

from typing import Any

from kilnlm.api.inputs import Recipe, anchored, as_config, find_tokenizer, open_data, survey_data
from kilnlm.config.yaml_files import as_yaml
from kilnlm.planning.choices import Choices
from kilnlm.runtime import console
from kilnlm.runtime.launch import follow_launcher, launch, placement


def prepare(config: Recipe = None, /, **keys: Any) -> dict[str, Any]:
    """Tokenise all the data into the cache, and return what `kilnlm prepare --json` prints."""
    whole = anchored(as_config(config, keys | {"data.stream": False}))
    follow_launcher()
    if place := placement():
        console.mute(place.rank > 0)
    elif (whole.devices or 1) > 1:
        launch(
            "prepare", whole.devices or 1, as_yaml(whole.given())
        )  # the ranks split the files, and fill the cache
    choices = Choices(whole.given())
    if whole.model.init_from or whole.model.arch in ("hf", "bit"):  # these bring their own tokenizer
        from kilnlm.planning.architecture import adopt_architecture

        adopt_architecture(choices)
    if whole.budget:  # the vocabulary follows what the budget buys
        from kilnlm.planning.speed import measure_here

        choices.speed = measure_here(choices)[1]
    tokenizer = find_tokenizer(choices, survey_data(whole))
    for line in choices.lines():
        console.say(line)
    if tokenizer is None:
        choices.fill("model.vocab_size", 2**31, "ids can be described without a model")
    with open_data(choices, tokenizer) as corpus:
        return corpus.check(whole.train.seq_len or 256)
