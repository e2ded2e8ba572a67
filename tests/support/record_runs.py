"""Under torchrun, on 4 ranks: trains short runs, and writes down their curves and a hash of their tensors.

It uses the public interface alone, so that it runs against any release.
Arguments: the lab's config, a folder for the results, and the names of the runs (by default, all).
"""

import hashlib
import json
import sys
from pathlib import Path

import torch.distributed as dist

from olmo_train import RunConfig, Trainer

T, C, P, E = "parallel.tensor=2", "parallel.context=2", "parallel.pipeline=2", "parallel.expert=2"
BF16, MUON, RECOMPUTE = "train.precision=bf16", "optim.name=muon", "train.activation_checkpointing=true"
MASKING = "data={document_masking: true, eos_token_id: 7}"
ODD = ["model={n_layers: 3, d_ff: 45}", "data.seq_len=29", "train={global_batch_size: 5, micro_batch_size: 2}"]
EXPERTS = ["model.moe={n_experts: 4, d_ff: 12, shared_d_ff: 9, dense_layers: 1, bias_rate: 0.01}", *ODD]
HYBRID = ["model={attention: [gated_deltanet, softmax_gated_nope], qkv_bias: true, qk_norm_per_head: true}", *ODD]
CHATS = ["model.vocab_size=259", "data={seq_len: 125, paths: LAB/chats/*.npy}", "train.global_batch_size=5"]
PLUGINS = [
    f"plugins={Path(__file__).parent / 'plugins/ideas.py'}",
    "model={mlp: kitchen_sink, attention: plain_softmax, dropout: 0.1}",
    "train.loss=smoothed",
    "extra.smoothing=0.1",
    *ODD,
]
RUNS = {
    "fsdp": ["train.micro_batch_size=1", "data.repetition_filter={max_count: 3}"],
    "hsdp": ["parallel={strategy: hsdp, shard_size: 2}", "model.init={name: mitchell, std: 0.02}"],
    "muon": [MUON, "model.tie_embeddings=true", "optim={mup_base_width: 16, schedule: {name: wsd}}"],
    "dropout": ["model={dropout: 0.1, attention_dropout: 0.1}", "model.init={name: full_megatron, zero_outputs: true}"],
    "masking": [MASKING, "model.sliding_window=8", BF16],
    "tensor": [*ODD, T, "model={n_kv_heads: 1, qkv_bias: true, norm: layer, norm_position: pre}", RECOMPUTE],
    "context": [*ODD, C, T, MASKING, "model={sliding_window: 8, attention: softmax_gated}"],
    "pipeline": [*ODD, P, "parallel.interleave=2", "model.tie_embeddings=true", BF16],
    "experts": [*EXPERTS, E, T, MUON, RECOMPUTE],
    "experts in stages": [*EXPERTS, C, P, "model.moe.score=sigmoid"],
    "hybrid": [*HYBRID, T, MASKING, MUON],
    "chats": [*CHATS, C, "model.moe={n_experts: 4, d_ff: 12}"],
    "plug-ins": [*PLUGINS, T, C, BF16, "optim.name=normalised"],
    "plug-ins in stages": [*PLUGINS, P, RECOMPUTE, "model.attention=[running_mean, softmax]", MUON],
}
COMPARED = ("train/", "eval/", "moe/", "optim/total_grad_norm", "optim/learning_rate")


def tensors_hash(model):
    """Hashes the names and values of the tensors that this rank's pipeline stages hold."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        digest.update(name.encode() + whole.detach().numpy().tobytes())
    return digest.hexdigest()


def record(config, folder, overrides):
    common = [f"save_folder={folder}", "train.duration=3", "eval.sets.held.paths=LAB/held/*.npy"]
    overrides = [override.replace("LAB", str(config.parent)) for override in common + overrides]
    trainer = Trainer(RunConfig.load(config, overrides))
    trainer.fit()

    hashes = [None] * dist.get_world_size()
    dist.all_gather_object(hashes, tensors_hash(trainer.model))
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    curves = [{key: value for key, value in row.items() if key.startswith(COMPARED)} for row in rows]
    return {"tensors": hashes, "curves": curves}


if __name__ == "__main__":
    config, folder = Path(sys.argv[1]), Path(sys.argv[2])
    records = {name: record(config, folder / name, RUNS[name]) for name in sys.argv[3:] or RUNS}
    if dist.get_rank() == 0:
        (folder / "records.json").write_text(json.dumps(records))
