"""The keys of the bit transformer."""

from kilnlm.config.values import Section


class BitShape(Section):
    pass
