"""Reads OLMo-core's `stepN` folders: the weights, Adam's moments, the step and data position."""

import io
import json
import re
from functools import cached_property

import torch

from olmo_train.base.errors import require
from olmo_train.base.pieces import Piece
from olmo_train.checkpoint.manifest import step_folder, step_folders
from olmo_train.checkpoint.progress import Progress
from olmo_train.checkpoint.state import Weights
from olmo_train.config.model import ModelConfig
from olmo_train.config.schema import convert
from olmo_train.config.yaml_text import MAX_BYTES
from olmo_train.data.stream import Stream
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.interop.olmo_core.config.model import olmo_core_name, translate_model
from olmo_train.interop.olmo_core.config.run import PACKS_DOCUMENTS
from olmo_train.interop.olmo_core.dcp import METADATA, DistributedCheckpoint
from olmo_train.interop.pickles import read_plain, reading
from olmo_train.storage import Location

_STATE = "model_and_optim"
_MOMENTS = "optim.state."


def is_olmo_core_step(folder: Location) -> bool:
    return (folder / _STATE / METADATA).exists() or (folder / METADATA).exists()


def newest_olmo_core_step(run: Location) -> Location | None:
    folders = (step_folder(run, step) for step in step_folders(run))
    return next(filter(is_olmo_core_step, folders), None)


class OlmoCoreCheckpoint(Weights):
    def __init__(self, folder: Location) -> None:
        self.folder = folder.parent if folder.name == _STATE else folder
        self.name = str(self.folder)
        file = self.folder / "config.json"
        require(
            file.exists(),
            f"{file} is missing: OLMo-core's checkpoint says nothing of its model without it",
        )
        with reading(str(file)):
            config = dict(json.loads(file.read_text(MAX_BYTES)))
            dataset = str((config.get("dataset") or {}).get("_CLASS_", ""))
        # Its loader's state calls packed samples "fsl" too.
        self._packs_documents = PACKS_DOCUMENTS.get(dataset.rpartition(".")[2], False)

        if "model" not in config:
            config = {"model": config}
        self.model = convert(ModelConfig, translate_model(config), "model")

    @cached_property
    def _stored(self) -> DistributedCheckpoint:
        if (self.folder / METADATA).exists():
            return DistributedCheckpoint(self.folder)
        return DistributedCheckpoint(self.folder / _STATE)

    def _optimizer_names(self) -> list[str]:
        return [name for name in self._stored.shapes if name.startswith(_MOMENTS)]

    @property
    def optimizer(self) -> str | None:  # type: ignore[override]
        kinds = {name.rpartition(".")[2] for name in self._optimizer_names()}
        if not kinds:
            return None
        return "adamw" if kinds == {"step", "exp_avg", "exp_avg_sq"} else "another optimizer's"

    @property
    def optimizer_updates(self) -> int:  # type: ignore[override]
        name = next(name for name in self._optimizer_names() if name.endswith(".step"))
        count = Piece.whole(torch.zeros(self._stored.shapes[name]))
        self._stored.fill(name, count)
        return int(count.local.max())

    def progress(self, stream: Stream) -> tuple[Progress, str]:
        """Return the progress, and the settings that `stream` would need to continue the data order."""
        file = self.folder / "train" / "rank0.pt"
        if not file.exists():
            return Progress(), ""
        with reading(str(file)):
            saved = read_plain(io.BytesIO(file.read()))
            step = int(saved["global_step"])
            tokens = saved["global_train_tokens_seen"]
            loader = saved["data_loader"]
            if not step:
                return Progress(), ""

            seq_len = loader.get("sequence_length")
            shuffles_samples = loader.get("max_target_sequence_length") in (None, seq_len)
            if loader.get("dataset_type") != "fsl" or self._packs_documents or not shuffles_samples:
                return Progress(), "OLMo-core's own data loader"

            # Its epochs count from 1, and each is shuffled as OLMo would with seed + epoch.
            position = (saved["epoch"] - 1) * stream.epoch_size
            position += loader["tokens_processed"] // seq_len
            needed = {"order": "olmo", "seed": loader["seed"] + 1, "seq_len": seq_len}

        now = {"order": stream.config.order, "seed": stream.seed, "seq_len": stream.config.seq_len}
        lacking = (f"data.{key}: {value}" for key, value in needed.items() if now[key] != value)
        return Progress(step, tokens, position), " and ".join(lacking)

    def fill(self, kind: str, targets: dict[str, Piece]) -> None:
        for name, target in targets.items():
            if kind == "model":
                theirs, target = self._locate(olmo_core_name(name), target)
                self._stored.fill(f"model.{theirs}", target)
                continue

            parameter, _, moment = name.rpartition(".")
            theirs, target = self._locate(olmo_core_name(parameter), target)
            if f"{_MOMENTS}{theirs}.step" in self._stored.shapes:
                self._stored.fill(f"{_MOMENTS}{theirs}.{moment}", target)
            else:  # It was frozen.
                target.local.zero_()

    def _locate(self, name: str, target: Piece) -> tuple[str, Piece]:
        """Return the stored tensor that holds `name`, and `target` as a piece of that tensor."""
        match = re.fullmatch(r"(.+\.attention\.w_)([qkv])\.weight", name)
        if not match or f"model.{match[1]}qkv.weight" not in self._stored.shapes:
            return name, target

        # Fused attention stores one [q; k; v].
        q_rows = self.model.n_heads * self.model.head_size
        kv_rows = self.model.kv_heads * self.model.head_size
        first_row = {"q": 0, "k": q_rows, "v": q_rows + kv_rows}[match[2]]
        offsets = (first_row + target.offsets[0], target.offsets[1])
        shape = (q_rows + 2 * kv_rows, target.shape[1])
        return f"{match[1]}qkv.weight", Piece(target.local, offsets, shape)

    def tokenizer(self) -> Tokenizer | None:
        return None
