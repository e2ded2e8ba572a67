"""Text to token files.

The inputs are grouped into parts, and a part is written as numbered shards. Both cuts depend on the
input alone, so the bytes never depend on the number of workers. A shard is finished once its sidecar
exists, which is how a second run knows what is missing.
"""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, count, islice
from typing import IO, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import Progress

from olmo_train.base.errors import require
from olmo_train.data.files import tokens as token_files
from olmo_train.data.files.formats import LENGTHS_SUFFIX, MASK_SUFFIX
from olmo_train.data.files.tokens import SIDECAR_SUFFIX, TOKENIZER_FILE, read_sidecar
from olmo_train.data.prepare.chats import ChatReader, for_chat
from olmo_train.data.prepare.documents import DocumentReader, Piece, kind_of
from olmo_train.data.prepare.encoding import encode_chats, encode_text
from olmo_train.data.prepare.folders import find_inputs
from olmo_train.data.prepare.options import PrepareOptions
from olmo_train.data.prepare.output import TRAIN, VALIDATION, Folders, Output, is_output
from olmo_train.data.prepare.separators import for_documents
from olmo_train.data.prepare.skipped import Skipped
from olmo_train.data.tokenizer import EOS, Tokenizer, load_tokenizer, train_bpe
from olmo_train.storage import Location, locate

PART_BYTES = 32 << 20  # Small inputs share a part, because every token file loses its tail.
BATCH_CHARS = 1 << 20
SHARD_BATCHES = 256
BPE_SAMPLE_CHARS = 1 << 30
CHAT_RULES = 2  # Raised when the same conversations come to give other tokens or masks.
T = TypeVar("T")


def _groups(items: Iterable[T], size_of: Callable[[T], int], target: int) -> Iterator[list[T]]:
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= target:
            yield group
            group, size = [], 0
    if group:
        yield group


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def prepare(inputs: list[str], out: str, options: PrepareOptions) -> Counter[str]:
    """Writes `out/*.npy`, and `out/validation/*.npy` if asked. Returns the counts of tokens and documents."""
    return Preparation(inputs, out, options).run()


class Preparation:
    """Making one finds the files, and loads or trains the tokenizer. Only `run` writes."""

    def __init__(self, inputs: list[str], out: str, options: PrepareOptions) -> None:
        options.check()
        self.options = options
        self.output = Output(locate(out), has_validation=options.validation > 0)
        self.totals: Counter[str] = Counter()
        self.skipped = Skipped(options.skip_bad_records)

        # The output folder may lie inside an input folder.
        self.files, self.passed_over = find_inputs(inputs, options.exclude, is_output)
        with ThreadPoolExecutor(32) as pool:
            self.stats = dict(zip(self.files, pool.map(lambda file: file.stat(), self.files), strict=True))
        has_text_files = "text" in map(kind_of, self.files)
        require(has_text_files or options.separator is None, "--separator is for text files, and the input has none")

        self.tail_from: int | None = None
        self.trained_on: str | None = None
        if options.chat:
            self.empty = f"{', '.join(inputs)}: there is no conversation with an assistant's turn"
            self.tokenizer = for_chat(self._named_tokenizer(), options)
            self.reader: DocumentReader = ChatReader(options, self.skipped, self.tokenizer)
        else:
            self.empty = f"{', '.join(inputs)}: the input is empty; there is no text to tokenize"
            self._set_up_for_text()
        self.dtype = np.dtype("<u2" if self.tokenizer.vocab_size <= 1 << 16 else "<u4")

    def _set_up_for_text(self) -> None:
        options = self.options
        if options.tokenizer.lower() == "bpe":
            self.reader = DocumentReader(options, self.skipped, [EOS])
            self.tail_from = self._tail_start()
            self.tokenizer = for_documents(self._trained_tokenizer(), options)
        else:
            self.tokenizer = for_documents(self._named_tokenizer(), options)
            eos = self.tokenizer.engine.id_to_token(self.tokenizer.eos_id or 0) or EOS
            is_special = self.tokenizer.eos_id in self.tokenizer.added_ids  # --eos-id may name a newline.
            self.reader = DocumentReader(options, self.skipped, [eos, EOS] if is_special else [EOS])
            self.tail_from = self._tail_start()
        self.skipped.counts.clear()  # All is read again.

    def _tail_start(self) -> int | None:
        """A single text file is one document, so its tail is held out: from this character on."""
        is_one_document = [kind_of(file) for file in self.files] == ["text"] and self.options.separator is None
        if not (self.options.validation and is_one_document):
            return None
        length = sum(len(piece.text) for piece in self.reader.pieces(self.files[0]))
        return int(length * (1 - self.options.validation))

    def _labelled(self, pieces: Iterable[Piece]) -> Iterator[tuple[str, Piece]]:
        """Yields each piece with its split. A hash of the text decides, so copies of a document stay together."""
        split = TRAIN
        seen = 0
        for piece in pieces:
            begins_record = not (piece.context or piece.repeats_conversation)
            if self.tail_from is None and begins_record and self.options.validation:
                held_out = zlib.crc32(hashlib.sha256(piece.text.encode()).digest()) / 2**32
                split = VALIDATION if held_out < self.options.validation else TRAIN
            elif self.tail_from is not None and 0 <= (cut := self.tail_from - seen) < len(piece.text):
                yield split, Piece(piece.text[:cut], piece.context, True)
                split = VALIDATION
                seen += cut
                piece = Piece(piece.text[cut:], "", piece.ends_document)
            seen += len(piece.text)
            yield split, piece

    def _describe(self, files: list[Location]) -> str:
        """Changes when these inputs, or the options that shape their tokens, do."""
        options = self.options
        facts = [(file.name, *self.stats[file]) for file in files]
        # Tokens from before these existed keep their recipe, unless they took a table for one document.
        later: list[object] = [name for name in ("bos", "special_tokens") if getattr(options, name)]
        later += sorted({"csv", "tsv"} & set(map(kind_of, files)))
        if options.separator is not None:
            later.append(options.separator)
        if options.chat:
            templates = self.tokenizer.extras.chat_templates
            later += [CHAT_RULES, templates, self.tokenizer.named_tokens, sorted(options.ignore_field)]
        return _digest(facts, options.text_field, options.validation, options.skip_bad_records, *later)

    def _named_tokenizer(self) -> Tokenizer:
        require(self.options.vocab_size is None, "--vocab-size is for --tokenizer bpe, which trains one")
        return load_tokenizer(self.options.tokenizer, self.options.eos_id)

    def _trained_tokenizer(self) -> Tokenizer:
        """Trains a tokenizer on the input, unless an earlier run has."""
        require(self.options.eos_id is None, "--tokenizer bpe makes its own EOS; leave out --eos-id")
        vocab_size = self.options.vocab_size or 32768
        self.trained_on = _digest(self._describe(self.files), vocab_size)
        for folder in (self.output.final[TRAIN], self.output.waiting[TRAIN]):
            sidecar = read_sidecar(folder / "part-00000-000.npy")
            if sidecar.get("trained_on") == self.trained_on and (folder / TOKENIZER_FILE).exists():
                saved = load_tokenizer((folder / TOKENIZER_FILE).url)
                if saved.digest == sidecar["tokenizer"]:
                    return saved

        # A corpus is too large to train on whole: each file gives its start, in proportion to its size.
        total = max(1, sum(stat.size for stat in self.stats.values()))

        def sample() -> Iterator[str]:
            for file in self.files:
                budget = BPE_SAMPLE_CHARS * self.stats[file].size / total
                for split, piece in self._labelled(self.reader.pieces(file)):
                    if split == TRAIN:
                        yield piece.text
                    if (budget := budget - len(piece.text)) <= 0:
                        break

        return train_bpe(sample(), vocab_size, self.options.bos)

    def run(self) -> Counter[str]:
        groups = _groups(self.files, lambda file: self.stats[file].size, PART_BYTES)
        parts = {f"part-{number:05d}": files for number, files in enumerate(groups)}
        require(parts, self.empty)
        separators = [index for index in (self.tokenizer.eos_id, self.tokenizer.bos_id) if index is not None]
        recipes = {
            part: _digest(self._describe(files), self.tokenizer.digest, *separators) for part, files in parts.items()
        }
        self.output.begin(recipes, self.options.overwrite)

        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Tokenizing", total=sum(stat.size for stat in self.stats.values()))
            for part, files in parts.items():
                self._write_part(part, files, recipes[part], lambda n: bar.advance(task, n))

        require(self.totals["train_tokens"] + self.totals["validation_tokens"], self.empty)
        for split in (TRAIN, VALIDATION) if self.options.validation else ():
            require(self.totals[f"{split}_tokens"], f"no document fell into the {split} split; change --validation")
        self.output.finish(self.tokenizer)
        return self.totals + self.skipped.counts + Counter(vocab_size=self.tokenizer.vocab_size)

    def _whole_shard(self, shard: str, recipe: str, folders: Folders) -> dict | None:
        """Returns the sidecar of a shard, if all of the shard is in these folders."""
        sidecar = read_sidecar(folders[TRAIN] / shard)
        if sidecar.get("recipe") != recipe:
            return None
        for split, folder in folders.items():
            tokens = sidecar["counts"].get(f"{split}_tokens", 0)
            if not tokens:
                continue
            sizes = {"": tokens * self.dtype.itemsize}
            if self.options.chat:
                sizes |= {MASK_SUFFIX: tokens, LENGTHS_SUFFIX: 4 * sidecar["counts"][f"{split}_documents"]}
            files = {folder / (shard + suffix): size for suffix, size in sizes.items()}
            has_files = all(file.exists() and file.stat().size == size for file, size in files.items())
            if not has_files or read_sidecar(folder / shard).get("recipe") != recipe:
                return None
        return sidecar

    def _write_part(self, part: str, files: list[Location], recipe: str, advance: Callable[[int], None]) -> None:
        """Writes those of a part's shards that an earlier run has not."""
        pieces = self._labelled(chain.from_iterable(self.reader.pieces(file, advance) for file in files))
        batches = _groups(pieces, lambda item: len(item[1].text) + 64, BATCH_CHARS)
        consumed = 0
        for number in count():
            shard = f"{part}-{number:03d}.npy"
            for folders in (self.output.final, self.output.waiting):
                if sidecar := self._whole_shard(shard, recipe, folders):
                    break
            else:
                folders = self.output.target
                start = number * SHARD_BATCHES - consumed
                sidecar = self._write_shard(shard, islice(batches, start, start + SHARD_BATCHES), recipe)
                consumed = (number + 1) * SHARD_BATCHES

            if sidecar:
                has_validation = sidecar["counts"].get(f"{VALIDATION}_tokens")
                self.output.keep(shard, folders, [TRAIN, VALIDATION] if has_validation else [TRAIN])
                self.totals.update(sidecar["counts"])
            if not sidecar or sidecar["last"]:
                advance(0 if consumed else sum(self.stats[file].size for file in files))
                return

    def _encode(self, batch: list[tuple[str, Piece]]) -> list[tuple[str, dict[str, np.ndarray], dict[str, int]]]:
        """Returns for each split what to add to its files, by the suffix of their names, and to its counts."""
        results = []
        for split in dict.fromkeys(split for split, _ in batch):
            pieces = [piece for own_split, piece in batch if own_split == split]
            if self.options.chat:
                arrays = encode_chats(self.tokenizer, pieces, self.dtype)
            else:
                arrays = {"": encode_text(self.tokenizer, pieces, self.dtype, bool(self.options.special_tokens))}
            counts = {"tokens": len(arrays[""]), "documents": sum(piece.ends_document for piece in pieces)}
            if self.options.chat:
                counts["targets"] = int(arrays[MASK_SUFFIX].sum())
                counts["conversations"] = sum(not piece.repeats_conversation for piece in pieces)
            results.append((split, arrays, counts))
        return results

    def _write_shard(self, shard: str, batches: Iterator[list[tuple[str, Piece]]], recipe: str) -> dict | None:
        counts: Counter[str] = Counter()
        n_batches = 0
        with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
            outputs: dict[tuple[str, str], IO[bytes]] = {}
            # The tokenizer fills all cores while this thread reads the next batch and writes the last.
            running = [pool.submit(self._encode, batch) for batch in islice(batches, 1)]
            if running:
                self.output.begin_shard(shard)
            while running:
                running += [pool.submit(self._encode, batch) for batch in islice(batches, 1)]
                n_batches += 1
                for split, arrays, added in running.pop(0).result():
                    for suffix, array in arrays.items():
                        if (split, suffix) not in outputs:
                            file = self.output.target[split] / (shard + suffix)
                            outputs[split, suffix] = stack.enter_context(file.create())
                        outputs[split, suffix].write(array.tobytes())
                    counts.update({f"{split}_{kind}": number for kind, number in added.items()})
        if not n_batches:
            return None
        for split in [VALIDATION, TRAIN] if (VALIDATION, "") in outputs else [TRAIN]:  # The train sidecar commits.
            sidecar = {
                "format": token_files.SIDECAR_FORMAT,
                "version": token_files.PLAIN_SIDECAR_VERSION,
                "dtype": self.dtype.name,
                "tokens": counts[f"{split}_tokens"],
                "tokenizer": self.tokenizer.digest,
                "vocab_size": self.tokenizer.vocab_size,
                "eos_id": self.tokenizer.eos_id,
                "counts": dict(counts),
                "recipe": recipe,
                "trained_on": self.trained_on,
                "last": n_batches < SHARD_BATCHES,
            }
            sidecar |= {"version": token_files.SIDECAR_VERSION, "chat": True} if self.options.chat else {}
            self.tokenizer.save(self.output.target[split])
            (self.output.target[split] / (shard + SIDECAR_SUFFIX)).write(json.dumps(sidecar, indent=1).encode())
        return sidecar
