"""The `model` section: which architecture, and that architecture's own keys."""

import json
import os
from contextlib import suppress
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from kilnlm.config.keys import explain_validation_error
from kilnlm.config.shapes import BitShape, LlamaShape, PMNetShape
from kilnlm.config.values import FREE, PathText, Section, parse_count, parse_real
from kilnlm.runtime.errors import did_you_mean

SHAPES: dict[str, type[Section]] = {
    "llama": LlamaShape,
    "qwen3": LlamaShape,
    "pmnet": PMNetShape,
    "bit": BitShape,
}
"""The class that defines the keys of each built-in architecture."""
IN_PROCESS = "<python>"
"""Takes the module's place in `model.arch`, for a Python object that no other process can import."""


class ModelConfig(Section):
    """The keys that all architectures have. Any other key under `model` is the architecture's own."""

    model_config = ConfigDict(extra="allow")

    arch: str = "llama"
    """`llama`, `qwen3`, `pmnet`, `bit`, `hf` (any causal model of transformers), or your own class as
    `package.module:Class` or `file.py:Class`."""
    init_from: PathText | None = None
    """Continued pretraining: a run, a model folder or a Hub model whose weights to start from."""
    config: PathText | None = None
    """For `hf`: the Hub name, folder or `config.json` that defines the architecture."""
    overrides: PathText | None = None
    """For `hf`: a JSON file of values to change in that config."""
    definition: str | None = None
    """For `hf`: that config as JSON text. kilnlm fills it in, so that a resume needs neither file."""
    generation: str | None = None
    """The stop ids and generation settings of the `init_from` model, as JSON text. kilnlm fills it in, so that
    checkpoints, branches and exports keep them."""
    trust_remote_code: bool = Field(default=False, json_schema_extra=FREE)
    """Run the Python code that comes with a model."""

    @model_validator(mode="after")
    def _check_architecture(self) -> Self:
        names = [*SHAPES, "hf"]
        _, without_drive = os.path.splitdrive(self.arch)
        if self.arch not in names and ":" not in without_drive:
            raise ValueError(
                f"model.arch is {self.arch!r}, which is none of {', '.join(names)} or module:Class."
                + did_you_mean(self.arch, names)
            )
        if self.arch != "hf" and (self.config or self.overrides):
            raise ValueError(
                "model.config and model.overrides apply only to model.arch hf. Set --model.arch hf."
            )
        return self

    @model_validator(mode="after")
    def _parse_own_keys(self) -> Self:
        shape = SHAPES.get(self.arch)
        # The architecture of a pretrained model is not known until its config has been read.
        arch_is_unknown = self.init_from and "arch" not in self.model_fields_set
        if shape is None or arch_is_unknown:
            self.own.update(_infer_types(self.own))
            return self
        try:
            self.own.update(shape(**self.own).model_dump(exclude_unset=True))
        except ValidationError as error:
            known = [f"model.{name}" for name in (*ModelConfig.model_fields, *shape.model_fields)]
            raise explain_validation_error(error, known, within="model") from None
        return self

    @property
    def own(self) -> dict[str, Any]:
        """The architecture's own keys."""
        assert self.model_extra is not None
        return self.model_extra


def _infer_types(value: Any) -> Any:
    """Read text as JSON, a boolean or a number where it is one, for keys whose types no class declares."""
    if isinstance(value, dict):
        return {key: _infer_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_infer_types(item) for item in value]
    if not isinstance(value, str):
        return value
    if value in ("True", "False"):
        return value == "True"
    for parse in (json.loads, parse_count, parse_real):
        with suppress(ValueError):
            return parse(value)
    return value
