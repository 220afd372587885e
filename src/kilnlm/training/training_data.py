"""The data of a run, opened."""

from dataclasses import dataclass
from typing import Any

from kilnlm.data.readers.hub_pins import Listings
from kilnlm.data.sampling.batch import Sampler, ValidationSet
from kilnlm.tokenizers import Tokenizer


@dataclass(frozen=True)
class TrainingData:
    sampler: Sampler
    validation_sets: dict[str, ValidationSet]
    tokenizer: Tokenizer | None
    """None where the data is token ids and no tokenizer was named."""
    digests: dict[str, str]
    """Of each source and of the tokenizer. A resume refuses a change."""
    summary: dict[str, Any]
    """Documents, tokens and skips, for `run.json`."""
    hub_listings: Listings
    has_conversations: bool = False
    """Among the training sources."""

    @property
    def forgetting_sets(self) -> list[str]:
        """The plain validation sets of a run that is judged by its conversations. They show what is forgotten."""
        plain = [name for name, one in self.validation_sets.items() if not one.has_conversations]
        return plain if self.has_conversations and len(plain) < len(self.validation_sets) else []
