"""The model of `eval` or `generate`, with its tokenizer: a saved one, or a module that the caller has loaded."""

import os
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from kilnlm.inference.argument_types import PATH, Expected, check_types, optional
from kilnlm.inference.generation import NEUTRAL_GENERATION_OPTIONS
from kilnlm.inference.loaded_module import LoadedModule
from kilnlm.inference.text_generator import TextGenerator
from kilnlm.kernels import apply_kernels
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.saved_config import as_id_list
from kilnlm.runs.saved_model import find_model
from kilnlm.runtime import devices, notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system import host
from kilnlm.tokenizers import Tokenizer

ModelOrPath = str | Path | nn.Module
_MODEL = Expected(str | os.PathLike | nn.Module, "a path, a Hub name, or a module from kilnlm.load")


class InferenceModel:
    """Saved weights are loaded on first use of `model`, so that a command can check its other inputs first."""

    def __init__(self, model: ModelOrPath, *, device: str, trusted: bool) -> None:
        check_types(_MODEL, model=model)
        # torch counts the host's cores, whatever a container's quota is.
        if (threads := host.within_cpu_quota(torch.get_num_threads())) < torch.get_num_threads():
            torch.set_num_threads(threads)
        self._module = None
        if isinstance(model, nn.Module):
            self._module = LoadedModule(model)
            self.saved = self._module.saved
            self.name = str(self.saved.folder)
            self.device = next(model.parameters()).device
            if device not in ("auto", self.device.type):
                raise UserError(
                    f"The device is {device}, but the module is on {self.device}. Move the module with .to(), "
                    "or leave the device at auto."
                )
        else:
            self.saved = find_model(model, trusted=trusted)
            self.name = str(model)
            self.device = torch.device(devices.device_type(device))

    @cached_property
    def model(self) -> LanguageModel:
        if self._module is not None:
            return self._module
        model = self.saved.load().to(self.device)
        apply_kernels(model)
        return model

    def find_tokenizer(self, override: str | None) -> Tokenizer | None:
        """The tokenizer that `--tokenizer` names, or else the model's own, if it has one."""
        check_types(optional(PATH), tokenizer=override)
        self.saved = self.saved.with_tokenizer(override)
        tokenizer = self.saved.tokenizer
        if tokenizer and tokenizer.vocab_size > self.model.vocab_size:
            advice = "Give the model's own tokenizer." if override else "They do not belong together."
            raise UserError(
                f"The tokenizer's vocabulary size is {tokenizer.vocab_size}, but the model's is "
                f"{self.model.vocab_size} ({self.name}). {advice}"
            )
        return tokenizer

    def require_tokenizer(self, override: str | None) -> Tokenizer:
        tokenizer = self.find_tokenizer(override)
        if tokenizer is None:
            raise UserError(f"{self.name} has no tokenizer. Give --tokenizer.")
        return tokenizer

    def text_generator(self, tokenizer: Tokenizer) -> TextGenerator:
        saved = self.saved
        options = saved.generation_config
        ignored = [
            key
            for key, neutral in NEUTRAL_GENERATION_OPTIONS.items()
            if options.get(key) not in (None, neutral)
        ]
        if ignored:
            notices.warn(
                f"The generation config of {self.name} sets {', '.join(ignored)}, which kilnlm does not apply. "
                "transformers may generate other text."
            )
        # Given no prompt, transformers starts from BOS. A model trained here without BOS has never seen one.
        start_ids = [] if saved.training else as_id_list(options.get("bos_token_id"))
        return TextGenerator(
            self.model,
            tokenizer,
            saved.context_length,
            saved.marks,
            stop_ids=saved.stop_ids,
            start_id=next((one for one in start_ids if one < self.model.vocab_size), None),
        )
