"""One record for each architecture. Importing this does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    module: str
    """Under `kilnlm.models`. It has `build` and `from_saved`, and is imported on first use."""
    built_in: bool = False
    """kilnlm's own code, on which the CPU kernels work."""
    is_llama: bool = False
    """Llama's layers and names, which the tuned defaults, the bigram initialisation and GGUF rely on."""


_ARCHITECTURES = {
    "llama": Architecture("llama", built_in=True, is_llama=True),
    "qwen3": Architecture("llama", built_in=True, is_llama=True),
    "pmnet": Architecture("pmnet.pmnet_model", built_in=True),
    "bit": Architecture("bit.bit_model", built_in=True),
    "hf": Architecture("external.hf"),
}
_CUSTOM = Architecture("external.custom")


def architecture(arch: str) -> Architecture:
    """The record for a value of `model.arch`. Any unknown value names a user's own class."""
    return _ARCHITECTURES.get(arch, _CUSTOM)  # `file.py:Class`, or `own` in a saved config
