"""The hashes by which a checkpoint knows a plug-in's source, which a later release has to compute alike."""

from olmo_train.data.inputs import open_stream
from tests.support.ranks import ROOT


def test_a_plugin_keeps_the_fingerprint_that_checkpoints_hold(lab):
    options = (f"plugins={ROOT}/examples/sums.py", "data.paths=[]", "data.sources.mine.plugin.name=sums")
    recorded = open_stream(lab.config(*options, "data.seq_len=64")).contents["mine"]
    assert recorded.parts[0].identity == (64_000_000, "13ae46908334")
    assert recorded.plugin.checksums["9967"] == "51354abeddd4"
