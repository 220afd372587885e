"""A saved model, set up for `eval` and `generate`: on its device, with the kernels applied."""

from functools import cached_property
from pathlib import Path

import torch

from kilnlm.inference.text_generator import TextGenerator
from kilnlm.kernels import apply_kernels
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.saved_model import find_model
from kilnlm.runtime import devices
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer, load_tokenizer


class InferenceModel:
    """The weights are loaded on first use of `model`, so that a command can check its other inputs first."""

    def __init__(self, name: str | Path, *, device: str, trusted: bool) -> None:
        self.name = name
        self.saved = find_model(name, trusted=trusted)
        self.device = torch.device(devices.device_type(device))

    @cached_property
    def model(self) -> LanguageModel:
        model = self.saved.load().to(self.device)
        apply_kernels(model)
        return model

    def find_tokenizer(self, override: str | None) -> Tokenizer | None:
        """The tokenizer that `--tokenizer` names, or else the model's own, if it has one."""
        tokenizer = load_tokenizer(override) if override else self.saved.tokenizer
        if tokenizer and tokenizer.vocab_size > self.model.vocab_size:
            raise UserError(
                f"The tokenizer's vocabulary size is {tokenizer.vocab_size}, but the model's is "
                f"{self.model.vocab_size}. Give the model's own tokenizer."
            )
        return tokenizer

    def require_tokenizer(self, override: str | None) -> Tokenizer:
        tokenizer = self.find_tokenizer(override)
        if tokenizer is None:
            raise UserError(f"{self.name} was trained on token ids and has no tokenizer. Give --tokenizer.")
        return tokenizer

    def text_generator(self, tokenizer: Tokenizer) -> TextGenerator:
        return TextGenerator(self.model, tokenizer, self.saved.context_length, self.saved.marks)
