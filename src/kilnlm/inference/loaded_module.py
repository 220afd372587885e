"""A module from `kilnlm.load` as the model of `generate` or `evaluate`, whatever its owner has done to it since."""

import inspect
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from kilnlm.models.protocol import LanguageModel, Output
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime.errors import UserError

_ORIGIN_ATTRIBUTE = "_kilnlm_origin"


@dataclass(frozen=True)
class _Origin:
    """The tokenizer and the configs that go with a module. Copies share them, and a pickle holds only their path."""

    saved: SavedModel

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, SavedModel]:
        return {"saved": SavedModel(self.saved.folder, self.saved.trusted)}


def load_with_origin(saved: SavedModel) -> LanguageModel:
    model = saved.load()
    description = SavedModel(saved.folder.absolute(), saved.trusted)  # without the open weight files
    # A run's folder may be pruned or trained anew while the module lives, so its files are read at once.
    # Another program's tokenizer waits until it is needed, as it may take seconds.
    if description.training:
        _ = description.readable_tokenizer, description.generation_config
    setattr(model, _ORIGIN_ATTRIBUTE, _Origin(description))
    return model


def loaded_from(model: object) -> str | None:
    """The folder or the Hub name from which kilnlm or transformers loaded a module, or a part of it."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if origin := vars(module).get(_ORIGIN_ATTRIBUTE):
            return str(origin.saved.folder)
        if name := vars(module).get("name_or_path"):
            return str(name)
    return None


class LoadedModule(LanguageModel):
    """Calls the caller's module, through any wrapper such as peft's, and leaves it as it was."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        loaded = [inner for inner in module.modules() if _ORIGIN_ATTRIBUTE in vars(inner)]
        if len(loaded) != 1:
            raise UserError(
                f"This {type(module).__name__} holds {len(loaded)} models from kilnlm.load, so its tokenizer is "
                "not known. Give what kilnlm.load returned, a wrapper around that, or the path of a saved model."
            )
        try:
            inspect.signature(module.forward).bind(
                None, targets=None, lengths=None, documents=None, cache=None
            )
        except TypeError as error:
            raise UserError(
                f"{type(module).__name__}.forward cannot stand in for the model's: {error}. "
                "Let it take (input_ids, **options), and pass them on."
            ) from None
        (inner,) = loaded
        assert isinstance(inner, LanguageModel)
        self.module = module
        self.saved: SavedModel = getattr(inner, _ORIGIN_ATTRIBUTE).saved
        self.vocab_size = inner.vocab_size
        self.max_length = inner.max_length
        self.reach = inner.reach
        self._new_cache = inner.new_cache

    def new_cache(self) -> Any:
        return self._new_cache()

    def forward(self, input_ids: Tensor, **options: Any) -> Output:
        """In eval mode, for this call alone: the caller may go on training between two chunks of a stream."""
        modes = {module: module.training for module in self.module.modules()}
        if not any(modes.values()):
            return self.module(input_ids, **options)
        self.module.eval()
        try:
            return self.module(input_ids, **options)
        finally:
            for module, was_training in modes.items():  # parents come first, and `train` sets their children
                module.train(was_training)
