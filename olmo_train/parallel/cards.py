"""What is known about each accelerator."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    pattern: str  # of torch.cuda.get_device_name()
    peak_flops: float  # dense bf16, for one torch device
    memory_bytes: float


CARDS = {
    "a100-40gb": Card(r"A100.*40GB", 312e12, 40e9),
    "a100-80gb": Card(r"A100\b", 312e12, 80e9),
    "h100-pcie": Card(r"H100 PCIe", 756e12, 80e9),
    "h100-nvl": Card(r"H100 NVL", 835e12, 94e9),
    "h100": Card(r"H100.*HBM3", 989e12, 80e9),
    "h200": Card(r"H200$", 989e12, 141e9),
    "mi250x": Card(r"MI250X", 191.5e12, 64e9),  # A torch device is one of the card's two dies.
    "mi300x": Card(r"MI300X", 1307.4e12, 192e9),
}


def peak_flops(device_name: str) -> float | None:
    return next((card.peak_flops for card in CARDS.values() if re.search(card.pattern, device_name)), None)
