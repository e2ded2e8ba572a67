"""Opens a run's data and its tokenizer, and checks that they belong together."""

from olmo_train.base.console import warn
from olmo_train.base.errors import require
from olmo_train.config import RunConfig
from olmo_train.config.data import DataConfig
from olmo_train.data.files.tokens import TokenFile
from olmo_train.data.stream import Stream
from olmo_train.data.tokenizer import Tokenizer, check_same_tokenizer, load_tokenizer, tokenizer_of, with_extras_of


def open_stream(config: RunConfig) -> Stream:
    return Stream(config.data, config.seed, config.model.vocab_size, config.train.global_batch_size)


def find_tokenizer(data: DataConfig, files: list[TokenFile]) -> Tokenizer | None:
    """Return the config's tokenizer, or else the one that `prepare` left with the files."""
    prepared = tokenizer_of(files)
    if data.tokenizer is None:
        return prepared

    named = load_tokenizer(data.tokenizer)
    check_same_tokenizer(prepared, named, f"data.tokenizer ({data.tokenizer})")

    eos_id = data.eos_token_id
    if None not in (eos_id, named.eos_id) and eos_id != named.eos_id:
        warn(f"the config's eos_token_id is {eos_id}, but that of {data.tokenizer} is {named.eos_id}")
    if named.eos_id is None:
        named.eos_id = eos_id
    return with_extras_of(named, prepared)


def masking_eos_id(data: DataConfig, vocab_size: int, tokenizer: Tokenizer | None) -> int | None:
    """Return the token that attention must not cross, if there is one."""
    if not data.document_masking:
        return None

    eos_id = data.eos_token_id
    if eos_id is None and tokenizer:
        eos_id = tokenizer.eos_id
    require(eos_id is not None, "data.document_masking needs data.eos_token_id, or a tokenizer")
    require(eos_id in range(vocab_size), f"data.eos_token_id ({eos_id}) is outside the vocabulary")
    return eos_id
