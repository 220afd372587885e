"""The keys that follow from a pretrained model or a transformers config."""

from kilnlm.planning.choices import Choices


def adopt_architecture(choices: Choices) -> None:
    """For a new run, before its tokenizer is found."""


def choose_vocabulary(choices: Choices, tokenizer_size: int) -> None:
    choices.fill("model.vocab_size", tokenizer_size, "the tokenizer's")
