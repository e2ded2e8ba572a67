"""Makes this process take the CUDA wheel for a ROCm one. Inductor makes many of its choices as it is imported."""

import sys
from types import SimpleNamespace

import torch

assert "torch._inductor.config" not in sys.modules
torch.version.hip = "7.0.0"
torch.version.cuda = None
torch.backends.cuda.enable_cudnn_sdp(False)

_properties = torch.cuda.get_device_properties


def _die(device=None):
    ours = _properties(device)
    shared = ("name", "major", "minor", "total_memory", "regs_per_multiprocessor", "max_threads_per_multi_processor")
    facts = {name: getattr(ours, name) for name in shared}
    facts |= {"gcnArchName": "gfx90a:sramecc+:xnack-", "warp_size": 64, "multi_processor_count": 110}
    facts |= {"shared_memory_per_block": 64 << 10, "shared_memory_per_block_optin": 64 << 10, "L2_cache_size": 8 << 20}
    return SimpleNamespace(**facts)


torch.cuda.get_device_properties = _die

import tests.cuda.fake_job  # noqa: E402, F401 (Each fork then has it loaded.)
