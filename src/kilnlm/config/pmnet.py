"""The keys of PMNet."""

from kilnlm.config.architectures import DecoderShape


class PMNetShape(DecoderShape):
    pass
