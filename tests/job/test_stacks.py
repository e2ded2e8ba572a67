import gc
import subprocess
import sys

import pytest

from olmo_train.job import stacks

# Each round leaves what a retried request does, a thread-local in a cycle, and then a collection falls due a little
# later than in the round before. One of them falls inside Python's own reading of the threads' frames.
READ_STACKS_BESIDE_GARBAGE = """
import faulthandler, gc, threading
from olmo_train.job import stacks

faulthandler.dump_traceback_later(60, exit=True)
gc.freeze()
for allocations in range(1, 30):
    gc.collect()
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(allocations)
    assert threading.get_ident() in stacks.all_stacks()
"""


def test_reading_the_stacks_does_not_deadlock_with_the_garbage_collector():
    subprocess.run([sys.executable, "-c", READ_STACKS_BESIDE_GARBAGE], check=True)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_reading_the_stacks_leaves_the_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        stacks.all_stacks()
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
