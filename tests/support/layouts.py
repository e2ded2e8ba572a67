"""Each kind of parallelism alone, in pairs and all together, as (ranks, overrides)."""

import pytest

T, C, P = "parallel.tensor=2", "parallel.context=2", "parallel.pipeline=2"
slow = pytest.mark.ci_only
EACH_KIND = [
    pytest.param(2, (T,), id="tensor"),
    pytest.param(2, (C,), id="context"),
    pytest.param(2, (P,), id="pipeline"),
]
INTERLEAVED = pytest.param(4, (C, P, "parallel.interleave=2"), id="context-pipeline", marks=slow)
PAIRS = [
    pytest.param(4, (T, C), id="tensor-context", marks=slow),
    pytest.param(4, (T, P), id="tensor-pipeline", marks=slow),
    INTERLEAVED,
]
ALL_KINDS = pytest.param(8, (T, C, P), id="all", marks=slow)
LAYOUTS = [*EACH_KIND, *PAIRS, ALL_KINDS]
# What `auto` gives a model that fits, and the lab turns off: the weights are gathered once for all micro-batches.
KEPT_WHOLE = pytest.param(2, ("parallel.reshard=false", "train.micro_batch_size=2"), id="kept-whole", marks=slow)
