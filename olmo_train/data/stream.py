"""The training data as a function: from a global sample index to a source, a file and an offset."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from olmo_train.base.errors import UserError, require
from olmo_train.config.data import DataConfig
from olmo_train.config.spans import parse_tokens
from olmo_train.data.comparison import contents_of, match_sources, source_change
from olmo_train.data.eras import with_era, with_mixes
from olmo_train.data.files.corpus import Corpus, Example, SampleReader
from olmo_train.data.files.label_masks import with_label_masks
from olmo_train.data.files.tokens import TokenFile, open_token_file, open_token_files
from olmo_train.data.history import Contents, DataHistory, Era, Mix, Part
from olmo_train.data.source_order import SourceOrder
from olmo_train.storage import locate


class Sample(NamedTuple):
    source: int  # an index into the config's sources, or -1 for a source that it no longer has
    file: TokenFile
    offset: int  # in tokens
    examples: tuple[Example, ...] = ()  # the conversations of a packed sample, the first of which is at `offset`


class Stream:
    """Opening one looks at every file, so one rank does it and sends the result to the others."""

    def __init__(self, config: DataConfig, seed: int, vocab_size: int, batch_size: int) -> None:
        self.config = config
        self.vocab_size = vocab_size
        self.seed = seed if config.seed is None else config.seed
        self.names = list(config.named_sources)

        self.corpora: list[Corpus] = []
        for name, source in config.named_sources.items():
            files = open_token_files(source.paths, source.dtype or config.dtype, vocab_size)
            corpus = Corpus(with_label_masks(files, source.label_masks), config.seq_len)
            corpus.report_packing(f"source {name}" if config.sources else "data.paths")
            self.corpora.append(corpus)
        self.reader = SampleReader(config, vocab_size, self.files)

        self.epoch_size = sum(map(len, self.corpora))
        require(
            self.epoch_size >= batch_size,
            f"the data is smaller than one batch: it holds {self.epoch_size} samples of data.seq_len "
            f"{config.seq_len}, and train.global_batch_size is {batch_size}",
        )
        if config.order == "olmo":
            self.epoch_size -= self.epoch_size % batch_size
        for name, corpus in self.corpus_by_name.items():
            require(len(corpus), f"no file of data source {name} is as long as data.seq_len ({config.seq_len})")

        self.contents = {name: contents_of(corpus) for name, corpus in self.corpus_by_name.items()}
        self.go_on_from(self.new_history(DataHistory()))

    @property
    def corpus_by_name(self) -> dict[str, Corpus]:
        return dict(zip(self.names, self.corpora, strict=True))

    @property
    def files(self) -> list[TokenFile]:
        return [file for corpus in self.corpora for file in corpus.files]

    # The history

    def go_on_from(self, history: DataHistory) -> None:
        """Follows `history`, which comes from `new_history` or `continued`."""
        self.history = history
        self._mixtures = [era.mixture() for era in history.eras]
        self._orders: dict[tuple[int, int], SourceOrder] = {}  # by era and source
        self._opened: dict[int, Corpus] = {}  # by the index of the history's contents

    def fingerprint(self) -> DataHistory:
        """Returns all that decides the stream, for a checkpoint."""
        return self.history

    def new_history(self, earlier: DataHistory) -> DataHistory:
        """Returns the history of a run that begins at sample 0, after the stages that `earlier` has seen."""
        return with_era(replace(earlier, eras=[]), self._era(position=0, tokens=0), self.contents)

    def continued(self, history: DataHistory, position: int) -> DataHistory:
        """Returns a run's `history`, with this config's data from the global sample `position` on."""
        last = history.eras[-1]
        tokens = last.tokens_before + (position - last.start) * last.seq_len
        era = self._era(position, tokens)
        if self.change_since(history) or self.source_changes_since(history):
            return with_era(history, era, self.contents, position)

        contents = list(history.contents)
        for source in last.sources:  # Its files may have moved.
            contents[source.cursor.contents] = self.contents[source.name]
        is_stage_start = any(mix.start == position for mix in self._staged_mixes(position, tokens))
        last = with_mixes(last, era.mixes, is_stage_start)
        return replace(history, contents=contents, eras=[*history.eras[:-1], last])

    def _staged_mixes(self, position: int, tokens: int) -> list[Mix]:
        """Returns a mix for each of `data.stages`, given that `tokens` tokens lie before the sample `position`."""
        mixes = []
        for stage in self.config.stages:
            samples_ahead = -((tokens - parse_tokens(stage.at)) // self.config.seq_len)
            mixes.append(Mix(position + samples_ahead, [stage.weights.get(name, 0) for name in self.names]))
        return mixes

    def _era(self, position: int, tokens: int) -> Era:
        """Returns the config's era from `position` on, as yet without sources."""
        weights = [
            len(corpus) if source.weight is None else source.weight
            for source, corpus in zip(self.config.named_sources.values(), self.corpora, strict=True)
        ]
        mixes = [Mix(position, weights)]
        for mix in self._staged_mixes(position, tokens):
            mixes = [*mixes, mix] if mix.start > position else [Mix(position, mix.weights)]
        return Era(self.seed, self.config.order, self.config.seq_len, self.epoch_size, [], mixes, tokens)

    def change_since(self, history: DataHistory) -> str | None:
        """Returns how the order, or the tokens of a source, differ from the last era's. That may be a mistake."""
        last = history.eras[-1]
        for key, old, new in [
            ("seed", last.seed, self.seed),
            ("seq_len", last.seq_len, self.config.seq_len),
            ("order", last.order, self.config.order),
        ]:
            if old != new:
                return f"data.{key} was {old} and is now {new}"

        recorded = {source.name: history.contents_of(source) for source in last.sources}
        corpora = self.corpus_by_name
        for name, old_name in match_sources(recorded, self.contents).items():
            if change := source_change(name, recorded[old_name], corpora[name]):
                return change
        if last.order == "olmo" and last.epoch_size != self.epoch_size:
            return "with data.order: olmo, train.global_batch_size decides where an epoch ends"
        return None

    def source_changes_since(self, history: DataHistory) -> list[str]:
        """Returns a phrase for each source that has been added, dropped or renamed since the last era."""
        recorded = {source.name: history.contents_of(source) for source in history.eras[-1].sources}
        matched = match_sources(recorded, self.contents)
        changes = [f"source {name} is added" for name in self.names if name not in matched]
        changes += [f"source {name} is dropped" for name in recorded if name not in matched.values()]
        changes += [f"source {old} is now named {name}" for name, old in matched.items() if old != name]
        return changes

    @property
    def mix_changes(self) -> list[int]:
        """The global sample indices at which another mix takes over."""
        return [mix.start for era in self.history.eras for mix in era.mixes][1:]

    def passes(self, n_samples: int) -> dict[str, float]:
        """Returns how often the first `n_samples` go over each source."""
        counts = self.history.counts(n_samples)
        return {name: counts[name] / len(corpus) for name, corpus in self.corpus_by_name.items()}

    # The samples

    def _pick(self, index: int) -> tuple[int, int, int]:
        """Returns a sample's era, its source within that era, and how many samples the source gave there before."""
        era = self.history.era_number(index)
        source, draw = self._mixtures[era].pick(index - self.history.eras[era].start)
        return era, source, draw

    def samples(self, indices: Sequence[int]) -> list[Sample]:
        draws: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        for index in indices:
            era_number, source_number, draw = self._pick(index)
            draws[era_number, source_number][index] = draw

        found = {}
        for (era_number, source_number), by_index in draws.items():
            era = self.history.eras[era_number]
            source = era.sources[source_number]
            if (era_number, source_number) not in self._orders:
                self._orders.setdefault((era_number, source_number), SourceOrder(self.history, era, source))
            numbers = self._orders[era_number, source_number].samples(list(by_index.values()))

            corpus = self._corpus(source.cursor.contents)
            in_config = self.names.index(source.name) if source.name in self.names else -1
            for index, number in zip(by_index, numbers, strict=True):
                found[index] = Sample(in_config, *corpus.find(number))
        return [found[index] for index in indices]

    def source_name(self, index: int) -> str:
        """Returns the name that the source of a global sample had at that point of the run."""
        era, source, _ = self._pick(index)
        return self.history.eras[era].sources[source].name

    def reader_for(self, index: int, samples: list[Sample]) -> SampleReader:
        """Returns a reader for a batch of any era, whose first global sample is `index`."""
        era = self.history.eras[self.history.era_number(index)]
        if era is self.history.eras[-1]:
            return self.reader
        files = self.files + [sample.file for sample in samples]
        return SampleReader(replace(self.config, seq_len=era.seq_len), self.vocab_size, files)

    def read(self, file: TokenFile, offset: int, examples: tuple[Example, ...] = ()) -> np.ndarray:
        return self.reader.tokens(file, offset, examples)

    def _corpus(self, index: int) -> Corpus:
        if index not in self._opened:
            recorded = self.history.contents[index]
            names = [name for name in self.names if self.contents[name] == recorded]
            self._opened[index] = self.corpus_by_name[names[0]] if names else self._reopened(recorded)
        return self._opened[index]

    def _reopened(self, recorded: Contents) -> Corpus:
        """Opens a source of an earlier era, from the config's files or else from where its own last were."""
        current = {(file.n_tokens, file.digest): file for file in self.files}

        def reopen(part: Part) -> TokenFile:
            file = current.get(part.identity)
            if file is None:
                file = open_token_file(locate(part.location), part.dtype or self.config.dtype, self.vocab_size)
                require((file.n_tokens, file.digest) == part.identity, f"{part.location} now holds other tokens")
            if file.mask and part.mask and file.mask.digest == part.mask.digest:
                return file
            masks = [part.mask.location] if part.mask and part.mask.location and not file.is_chat else []
            return with_label_masks([replace(file, mask=None)], masks)[0]

        try:
            with ThreadPoolExecutor(32) as pool:
                return Corpus(list(pool.map(reopen, recorded.parts)), recorded.seq_len)
        except UserError as error:
            raise UserError(f"that step read files which the config no longer names: {error}") from None
