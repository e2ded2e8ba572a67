"""Makes a folder of recorded/ from the olmo.yaml in it, with allenai/OLMo's own trainer, on a CPU.

In an environment with `ai2-olmo[train]==0.6.0`: python record_olmo_run.py FOLDER STEP_TO_SAVE
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from olmo import OLMo, TrainConfig
from olmo.data import build_train_dataloader
from olmo.optim import build_optimizer, build_scheduler
from olmo.train import Trainer


def record(folder, saved_step):
    os.chdir(folder)
    tokens = np.random.default_rng(0).integers(1, 5, 1600).cumsum() % 61
    tokens[200:300] = 7  # for the repetition filter
    tokens.astype(np.uint16).tofile("tokens.npy")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.cuda.get_rng_state = torch.get_rng_state  # It saves the GPU's generator, with or without a GPU.
    torch.manual_seed(0)
    config = TrainConfig.load("olmo.yaml", ["save_overwrite=true"])
    config.save_interval_unsharded, config.save_interval = saved_step, 10**6
    config.device_train_batch_size = config.global_train_batch_size
    config.model.init_device = "cpu"
    model = OLMo(config.model)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    parts = (build_optimizer(config, wrapped), build_scheduler(config), build_train_dataloader(config))
    trainer = Trainer(config, model, wrapped, *parts, torch.device("cpu"), [])
    step, rows = trainer.train_step, []

    def logged_step(*arguments, **options):
        metrics = step(*arguments, **options)
        rows.append({"step": trainer.global_step, "optim/learning_rate_group0": trainer.optim.param_groups[0]["lr"]})
        rows[-1] |= {key: metrics[key] for key in ("train/CrossEntropyLoss", "optim/total_grad_norm")}
        return metrics

    trainer.train_step = logged_step
    name = f"step{saved_step}-unsharded"
    if not saved_step:
        config.save_interval_unsharded = 10**6
        trainer.save_unsharded_checkpoint()
    trainer.fit()
    shutil.copytree(Path(config.save_folder, name), name, dirs_exist_ok=True)
    shutil.rmtree(config.save_folder)
    Path("olmo-metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    record(sys.argv[1], int(sys.argv[2]))
