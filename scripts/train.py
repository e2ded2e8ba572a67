"""torchrun --nproc-per-node=N scripts/train.py CONFIG [OVERRIDE...]"""

import sys

from olmo_train.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
