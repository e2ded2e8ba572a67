"""Additions that are made up as they are read. Choose them with `data.sources.NAME.plugin: {name: sums}`."""

import random

from olmo_train import register


@register("source", "sums")
class Sums:
    def __init__(self, seq_len: int, digits: int = 3) -> None:
        self.seq_len = seq_len
        self.limit = 10**digits

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[list[int], list[bool]]:
        chance = random.Random(index)  # A generator of its own makes the sample a function of its index.
        ids: list[int] = []
        is_target: list[bool] = []
        while len(ids) < self.seq_len:
            a = chance.randrange(self.limit)
            b = chance.randrange(self.limit)
            question = f"{a}+{b}=".encode()  # These are the ids of the `bytes` tokenizer.
            answer = f"{a + b}\n".encode()
            ids += question + answer
            is_target += [False] * len(question) + [True] * len(answer)
        return ids[: self.seq_len], is_target[: self.seq_len]
