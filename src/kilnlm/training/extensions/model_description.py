"""How a run knows again a model that was given as a Python object: by what it prints, as no file holds its code."""

import re
import sys
from itertools import zip_longest
from typing import Any

from kilnlm.config.model import ModelConfig
from kilnlm.models.build import build_on_meta
from kilnlm.models.external.given_model import given_model
from kilnlm.models.external.hf import TransformersModel
from kilnlm.models.protocol import count_parameters
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError

_ADDRESS = re.compile(r" at 0x\w+")
# Where an instance came from, and what saving it sets.
_INCIDENTAL_KEYS = ("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version")


def describe_given_model(config: ModelConfig) -> dict[str, Any]:
    """For `run.json`. Empty where no object is given."""
    if given_model() is None:
        return {}
    model = build_on_meta(config)
    lines = [line.strip() for line in _ADDRESS.sub("", repr(model)).splitlines()]
    libraries = ["torch", "kilnlm"]
    if isinstance(model, TransformersModel):
        settings = sorted(model.config.to_dict().items())
        lines += [f"{key}={value}" for key, value in settings if key not in _INCIDENTAL_KEYS]
        libraries.append("transformers")
    versions = [str(sys.modules[name].__version__) for name in libraries]
    return {"model": {"lines": [*lines, f"{count_parameters(model):,} parameters"], "versions": versions}}


def check_given_model(config: ModelConfig, described: dict[str, Any]) -> None:
    """After an upgrade there is only a warning, as the same model may then print otherwise."""
    if "model" not in described or given_model() is None:
        return
    before, now = described["model"], describe_given_model(config)["model"]
    for old, new in zip_longest(before["lines"], now["lines"], fillvalue="nothing"):
        if old == new:
            continue
        change = f"The run's model had {old:.200}, where this one has {new:.200}."
        if before["versions"] == now["versions"]:
            raise UserError(f"{change} Give the same model, or another out.")
        notices.warn(f"{change} A library was upgraded meanwhile, which may be the cause.")
        return
