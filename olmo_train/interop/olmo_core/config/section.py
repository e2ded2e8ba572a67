"""A section of OLMo-core's config.json, and the keys that concern only its machinery."""

from typing import Any, ClassVar

from olmo_train.base.errors import require
from olmo_train.interop.foreign import ForeignSection


class Section(ForeignSection):
    """The file leaves out a key whose value is None, so such a key has no other default."""

    TRAINER = "OLMo-core"
    MACHINERY: ClassVar = {
        "": "launch backend",
        "model.": "dtype init_seed",
        "model.lm_head.": "dtype loss_implementation",
        "attention": "use_flash backend dtype use_recompute_qkv_prep",
        "feed_forward": "dtype",
        "norm": "dtype full_precision",
        "rope": "full_precision",
        "dataset.": "metadata include_instance_metadata work_dir ignore_fingerprint_mismatch mix_base_dir",
        "dataset.tokenizer.": "pad_token_id bos_token_id",
        "data_loader.": """work_dir num_threads num_workers prefetch_factor target_device_type
            ignore_fingerprint_mismatch""",
        "train_module.": """compile_model pp_config tp_config cp_config ep_config state_dict_save_opts
            state_dict_load_opts label_ignore_index""",
        "float8.ao": """enable_fsdp_float8_all_gather pad_inner_dim emulate force_recompute_fp8_weight_in_bwd
            round_scales_to_power_of_2""",
        "train_module.optim.": "compile fixed_fields foreach fused dtype",
        "train_module.scheduler.": "lr_field initial_lr_field",
        "trainer.": """work_dir load_strategy checkpointer device save_overwrite cancel_check_interval async_bookkeeping
            bookkeeping_soft_timeout no_checkpoints no_evals checkpoints_to_eval""",
    }

    def __init__(self, values: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(values, *arguments, **options)
        self.values = {key: value for key, value in self.values.items() if value is not None}
        self.asked += ["_CLASS_", "type"]
        self._children: dict[str, Section] = {}

    def section(self, key: str, kind: str | None = None) -> "Section":
        """Return a subsection. Each is opened once, although a block is read for every layer."""
        if key not in self._children:
            self._children[key] = super().section(key, kind)
        return self._children[key]

    def needed_section(self, key: str, kind: str) -> "Section":
        self.require(key in self.values, f"has no {key}, which olmo_train needs")
        return self.section(key, kind)

    def of_class(self, meanings: dict[str, Any], default: str = "") -> Any:
        """Return what this section's class means. Only its name is read: nothing is imported."""
        name = str(self.values.get("_CLASS_", default)).rpartition(".")[2]
        self.require(
            name in meanings,
            f"is {name or 'of no class'}; olmo_train takes {' or '.join(meanings)}",
        )
        return meanings[name]

    def require(self, condition: object, problem: str) -> None:
        require(condition, f"{self.prefix[:-1]} {problem}")

    def needed(self, key: str, kind: Any) -> Any:
        self.require(key in self.values, f"has no {key}, which olmo_train needs")
        return self.get(key, kind)

    def optional(self, key: str, kind: str | None = None) -> "Section | None":
        return self.section(key, kind) if self.raw(key) is not None else None

    def only(self, key: str, value: float) -> None:
        """Refuse any number but `value`."""
        require(
            self.get(key, float, value) == value,
            f"{self.prefix}{key} must be {value}: olmo_train has no other",
        )
