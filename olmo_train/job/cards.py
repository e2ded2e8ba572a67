"""The known accelerators, and a description of a job's machine."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    pattern: str  # of torch.cuda.get_device_name()
    peak_flops: float  # dense bf16, for one torch device
    memory_bytes: float  # as torch sees it; the "GB" in a card's name are nearer to GiB
    # The planner's assumptions, in bytes/s a device: what a ring reaches within a node, and its
    # share of the network.
    node_bandwidth: float
    network_bandwidth: float
    float8: bool = True


CARDS = {
    "a100-40gb": Card(r"A100.*40GB", 312e12, 42.4e9, 230e9, 12.5e9, False),
    "a100-80gb": Card(r"A100\b", 312e12, 85.1e9, 230e9, 25e9, False),
    "h100-pcie": Card(r"H100 PCIe", 756e12, 85.1e9, 40e9, 12.5e9),
    "h100-nvl": Card(r"H100 NVL", 835e12, 99.9e9, 40e9, 12.5e9),
    "h100": Card(r"H100.*HBM3", 989e12, 85.1e9, 350e9, 50e9),
    "h200": Card(r"H200$", 989e12, 150.1e9, 350e9, 50e9),
    # A torch device is one of this card's two dies.
    "mi250x": Card(r"MI250X", 191.5e12, 68.7e9, 100e9, 12.5e9, False),
    "mi300x": Card(r"MI300X", 1307.4e12, 206.1e9, 300e9, 50e9),
}


class Machine(NamedTuple):
    """All that a run's set-up depends on. `train` measures it; `check` takes it from its flags."""

    ranks: int
    node_size: int
    device_type: str
    memory_bytes: float  # for one rank
    native_bf16: bool = True
    has_compiler: bool = True
    float8: bool = True  # A CPU emulates it.


def find_card(device_name: str) -> Card | None:
    return next((card for card in CARDS.values() if re.search(card.pattern, device_name)), None)


def peak_flops(device_name: str) -> float | None:
    card = find_card(device_name)
    return card.peak_flops if card else None
