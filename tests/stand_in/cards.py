"""The devices that the stand-in can be."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: tuple[int, int] | None
    """The CUDA compute capability. None makes it a Mac."""
    memory: int
    """Bytes. An allocation beyond them fails as on the device."""
    count: int = 1
    """What `device_count` reports. Tensors live on the first device only."""
    multiprocessors: int = 132

    @property
    def type(self):
        return "cuda" if self.capability else "mps"


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 85 * 10**9)
T4 = Card("Tesla T4", (7, 5), 15 * 10**9, multiprocessors=40)
MAC = Card("Apple M2", None, 11 * 10**9)
