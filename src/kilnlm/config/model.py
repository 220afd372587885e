"""The `model` section: which architecture, and that architecture's own keys."""

from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from kilnlm.config.keys import explain, loosely_typed
from kilnlm.config.shapes import BitShape, LlamaShape, PMNetShape
from kilnlm.config.values import FREE, PathText, Section
from kilnlm.runtime.errors import did_you_mean

SHAPES: dict[str, type[Section]] = {
    "llama": LlamaShape,
    "qwen3": LlamaShape,
    "pmnet": PMNetShape,
    "bit": BitShape,
}


class ModelConfig(Section):
    """Beside these keys, the architecture's own."""

    model_config = ConfigDict(extra="allow")

    arch: str = "llama"
    """`llama`, `qwen3`, `pmnet`, `bit`, `hf`, or your own class as `package.module:Class` or `file.py:Class`."""
    init_from: PathText | None = None
    """A run, a model folder or a Hub model whose weights to go on from."""
    config: PathText | None = None
    """For `hf`: the Hub name, folder or `config.json` that defines the architecture."""
    overrides: PathText | None = None
    """For `hf`: a JSON file of values to change in that config."""
    definition: str | None = None
    """For `hf`: that config as JSON text. It is filled in, so that a resume needs neither file."""
    trust_remote_code: bool = Field(default=False, json_schema_extra=FREE)
    """Run the Python code that comes with a model."""

    @model_validator(mode="after")
    def _own_keys(self) -> Self:
        own, names = self.own, [*SHAPES, "hf"]
        if self.arch not in names and ":" not in self.arch:
            raise ValueError(
                f"model.arch is {self.arch!r}, which is none of {', '.join(names)} or module:Class."
                + did_you_mean(self.arch, names)
            )
        if self.arch != "hf" and (self.config or self.overrides):
            raise ValueError(
                "model.config and model.overrides serve model.arch hf alone. Set --model.arch hf."
            )
        if self.init_from and "arch" not in self.model_fields_set:  # not known until that model is read
            own.update(loosely_typed(own))
            return self
        shape = SHAPES.get(self.arch)
        try:
            own.update(shape(**own).model_dump(exclude_unset=True) if shape else loosely_typed(own))
        except ValidationError as error:
            known = [f"model.{key}" for cls in (ModelConfig, shape) if cls for key in cls.model_fields]
            raise explain(error, known, within="model") from None
        return self

    @property
    def own(self) -> dict[str, Any]:
        """The architecture's own keys."""
        assert self.model_extra is not None
        return self.model_extra
