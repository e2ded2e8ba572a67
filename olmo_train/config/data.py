"""The `data` section of a config."""

from dataclasses import dataclass, field
from typing import Any, Literal

from olmo_train.base.errors import require, require_at_most, require_positive
from olmo_train.config.spans import parse_tokens

Dtype = Literal["uint8", "uint16", "uint32", "uint64"]
DATA_LIMITS = {"seq_len": 1 << 24, "prefetch": 1 << 14}


@dataclass
class SourceConfig:
    paths: list[str] = field(default_factory=list)
    """Token files: local, `s3://`, `gs://`, `hf://datasets/` or `http(s)://`, with globs where the store can list."""
    weight: float | None = None
    """Its share of the samples, relative to the other weights. If no source has one, size decides."""
    dtype: Dtype | None = None
    """Overrides `data.dtype`."""
    label_masks: list[str] = field(default_factory=list)
    """As `data.label_masks`, for this source's files."""
    plugin: dict[str, Any] | None = None
    """A [plug-in](plugins.md#a-new-source) in place of `paths`: its `name`, and keys for its constructor."""

    def check(self, key: str) -> None:
        if self.plugin is None:
            require(self.paths, f"{key}.paths is empty")
            return

        require(not self.paths, f"{key} has both paths and a plugin; set paths to [], or plugin to null")
        require(isinstance(self.plugin.get("name"), str), f"{key}.plugin needs a name")
        require("seq_len" not in self.plugin, f"{key}.plugin gets its seq_len from data.seq_len; leave it out")
        require(not self.dtype, f"{key}.dtype is for token files, and not for a plugin")
        require(not self.label_masks, f"{key}.label_masks is for token files; a plugin returns (ids, label mask)")


@dataclass
class MixStage:
    at: int | str
    """The token count at which this mix takes over."""
    weights: dict[str, float]
    """Source name to weight. A source that is left out gets none."""


@dataclass
class RepetitionFilter:
    min_period: int = 1
    """The shortest repeating unit, in tokens."""
    max_period: int = 13
    """The longest repeating unit, in tokens."""
    max_count: int = 32
    """A sample in which a unit appears this many times in a row is masked from the loss."""


@dataclass
class DataConfig:
    seq_len: int
    """The sequence length. The first token of a sample is no target, so a sample has `seq_len` − 1 targets."""
    paths: list[str] = field(default_factory=list)
    """Token files that form one source. A path that is listed twice is read twice an epoch."""
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    """Named, weighted sources, in place of `paths`."""
    stages: list[MixStage] = field(default_factory=list)
    """Other weights for the same sources, from given token counts on."""
    dtype: Dtype | None = None
    """Needed for files that have no header, sidecar or index."""
    tokenizer: str | None = None
    """`bytes`, a `tokenizer.json` or a hub id. By default, the one that the sidecars name."""
    eos_token_id: int | None = None
    """The token that ends a document. By default, what the sidecars or the tokenizer say."""
    document_masking: bool = False
    """Mask attention between the documents of a sample, which an EOS separates."""
    repetition_filter: RepetitionFilter | None = None
    """Mask degenerate samples from the loss. `{}` turns it on with OLMo's settings."""
    order: Literal["keyed", "olmo"] = "keyed"
    """`olmo` repeats OLMo's shuffle, which builds an index of 4 bytes a sample on each rank."""
    seed: int | None = None
    """Seeds the shuffle alone. By default, the run's seed."""
    cache: bool = False
    """Download each remote file whole on first use, instead of reading ranges."""
    prefetch: int = 4
    """How many batches are read ahead."""
    allow_change: bool = False
    """Resume although a source's files, `seq_len`, `seed` or `order` differ. The run goes on with unseen tokens."""
    label_masks: list[str] = field(default_factory=list)
    """A [mask](chat.md#label-masks) for each file of `paths`, in order: one bool a token, true where it is a target."""
    drop_overlong: bool = False
    """Leave out the conversations that are longer than `seq_len`, even if they are over 1% of a source or a set."""

    def __post_init__(self) -> None:
        require(self.seq_len >= 2, f"data.seq_len must be at least 2, not {self.seq_len}")
        require_positive("data", self, "prefetch")
        require_at_most("data", self, DATA_LIMITS)
        require_positive("data", self, "seed", "eos_token_id", or_zero=True)

        self._check_sources()
        self._check_mixes()
        require(self.order == "keyed" or not self.sources, "data.order: olmo takes data.paths, not sources")
        if rule := self.repetition_filter:
            require(
                1 <= rule.min_period <= rule.max_period and rule.max_count >= 2,
                "data.repetition_filter needs 1 <= min_period <= max_period, and a max_count of 2 or more",
            )

    def _check_sources(self) -> None:
        require(not (self.paths and self.sources), "give data.paths or data.sources, not both")
        require(self.paths or self.sources, "data.paths is missing: name the token files to train on")
        require(not (self.label_masks and self.sources), "with data.sources, give label_masks within each source")
        for name, source in self.sources.items():
            source.check(f"data.sources.{name}")

    def _check_mixes(self) -> None:
        weights = {name: source.weight for name, source in self.sources.items() if source.weight is not None}
        require(len(weights) in (0, len(self.sources)), "data.sources: give every source a weight, or none")
        starts = [0] + [parse_tokens(stage.at, "data.stages.at") for stage in self.stages]
        require(starts == sorted(set(starts)), "data.stages must start at rising token counts above 0")

        mixes = [stage.weights for stage in self.stages]
        if weights:
            mixes.append(weights)
        for mix in mixes:
            for name in mix:
                require(name in self.sources, f"data.stages names {name!r}, which is not in data.sources")
            is_valid = mix and min(mix.values()) >= 0 and max(mix.values()) > 0
            require(is_valid, f"the weights of data sources must be 0 or more, and not all 0: {mix}")

    @property
    def named_sources(self) -> dict[str, SourceConfig]:
        """The sources, sorted by name so that the order of keys in a file cannot change a run."""
        if not self.sources:
            return {"data": SourceConfig(self.paths, label_masks=self.label_masks)}
        return dict(sorted(self.sources.items()))

    def chosen_parts(self) -> list[tuple[str, str, str]]:
        """Returns the key, the kind and the name of each plug-in that this section chooses."""
        return [
            (f"data.sources.{name}.plugin.name", "source", source.plugin["name"].strip().lower())
            for name, source in self.sources.items()
            if source.plugin
        ]
