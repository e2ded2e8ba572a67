"""Says how much of a step's work is padding, and on how many ranks there would be none."""

from collections.abc import Iterator

from olmo_train.config.loop import TrainConfig
from olmo_train.parallel.layout import divisors
from olmo_train.plan.batches import micro_batches_on
from olmo_train.plan.estimate import Setup


def padding_notes(train: TrainConfig, setup: Setup) -> Iterator[str]:
    """Yield a line for each batch size that does not fill its micro-batches on every rank."""
    if pairs := setup.workload.pairs:
        share = setup.workload.pair_padding(setup.layout, setup.micro_batch_size)
        yield (
            f"A batch of {train.global_batch_size} pairs is packed into about {pairs.mean_rows:.3g} rows of "
            f"{pairs.width:,} tokens, and about {share:.1%} of the work is padding"
        )
        return

    for size in dict.fromkeys([*(stage.size for stage in train.batch_ramp), train.global_batch_size]):
        rows = setup.layout.data * micro_batches_on(setup.layout, size, setup.micro_batch_size, setup.same_bits).rows
        if rows > size:
            note = f"A batch of {size} runs as {rows} rows, so {1 - size / rows:.1%} of the work is padding"
            yield note + _sizes_that_divide(setup, size) if setup.same_bits else note


def _sizes_that_divide(setup: Setup, batch_size: int) -> str:
    """Return how much of the cluster idles under `same_bits`, and the nearest numbers of ranks at which none would."""
    layout = setup.layout
    n_micro_batches = -(-batch_size // setup.micro_batch_size)
    idle = 1 - n_micro_batches / (-(-n_micro_batches // layout.data) * layout.data)
    if not idle:
        return ""

    fitting = [data for data in divisors(n_micro_batches) if data * layout.context % layout.expert == 0]
    fewer = [data for data in fitting if data < layout.data][-1:]
    more = [data for data in fitting if data > layout.data][:1]
    nearest = " or ".join(str(data * layout.ranks // layout.data) for data in fewer + more)
    advice = f", and would not on {nearest} ranks" if nearest else ""
    return (
        f". With {n_micro_batches} micro-batches of {setup.micro_batch_size}, {idle:.1%} of the cluster idles{advice}"
    )
