import os

import pytest

# These need torch's CUDA wheel and the stand-in driver, which `make test-cuda` sets up.
collect_ignore_glob = [] if "libcuda.so" in os.environ.get("LD_PRELOAD", "") else ["test_*.py"]
# A patch of Inductor's config holds for one thread, and the backward pass, which compiles too, has its own.
if not collect_ignore_glob:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """New for each session, so that every kernel is really compiled, and shared by its workers."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
