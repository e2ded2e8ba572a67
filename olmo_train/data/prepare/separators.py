"""The tokens that `prepare` puts around each document: chooses them, and says what they are."""

from dataclasses import replace

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError, require
from olmo_train.data.prepare.options import PrepareOptions
from olmo_train.data.tokenizer import USUAL_EOS, Tokenizer


def _describe_token(tokenizer: Tokenizer, index: int) -> str:
    return f"{tokenizer.engine.id_to_token(index)} (id {index})"


def describe_separators(tokenizer: Tokenizer) -> str:
    assert tokenizer.eos_id is not None
    begins = ""
    if tokenizer.bos_id is not None:
        begins = f"begins with {_describe_token(tokenizer, tokenizer.bos_id)} and "
    return f"Each document {begins}ends with {_describe_token(tokenizer, tokenizer.eos_id)}."


def describe_turn_ends(tokenizer: Tokenizer) -> str:
    ends = " or ".join(_describe_token(tokenizer, index) for index in tokenizer.extras.turn_end_ids)
    return f"The assistant's text counts in the loss, with the {ends} that ends its turn."


def _end_of_text_id(tokenizer: Tokenizer, name: str) -> int:
    """Return the token that ends a document. An instruct model's EOS ends a turn instead."""
    if tokenizer.eos_id is None:
        raise UserError(f"cannot tell which token of {name} is EOS; give --eos-id")
    eos = tokenizer.engine.id_to_token(tokenizer.eos_id) or ""
    added = [token for token in USUAL_EOS if tokenizer.first_id(token) in tokenizer.added_ids]
    usual = tokenizer.first_id(*added)

    ends_turns = eos not in USUAL_EOS and "eos_token" in (tokenizer.extras.chat_template or "")
    if not (tokenizer.is_chat_marker(eos) or (ends_turns and usual is not None)):
        return tokenizer.eos_id
    if usual is None:
        raise UserError(
            f"the EOS of {name}, {_describe_token(tokenizer, tokenizer.eos_id)}, ends a turn of a chat, and it has no "
            "end-of-text token. Name the token that ends a document with --eos-id"
        )
    return usual


def _keeping_its_stop_token(tokenizer: Tokenizer) -> Tokenizer:
    """Keep a chat model's own EOS as its stop token, if nothing else says where an answer ends."""
    own = tokenizer.first_id(tokenizer.extras.token("eos"))
    if own is None or own == tokenizer.eos_id or tokenizer.extras.eos_ids:
        return tokenizer
    own_text = tokenizer.engine.id_to_token(own) or ""
    if not (tokenizer.extras.chat_template or tokenizer.is_chat_marker(own_text)):
        return tokenizer
    token_ids = tokenizer.extras.token_ids | {"eos_token_id": own}
    return replace(tokenizer, extras=replace(tokenizer.extras, token_ids=token_ids))


def for_documents(tokenizer: Tokenizer, options: PrepareOptions) -> Tokenizer:
    """Return the tokenizer with the tokens that go around each document.

    Refuse one without them.
    """
    name = options.tokenizer
    eos_id = _end_of_text_id(tokenizer, name) if options.eos_id is None else options.eos_id
    size = tokenizer.vocab_size
    require(eos_id in range(size), f"--eos-id {eos_id} is outside the vocabulary of {size}")
    tokenizer = _keeping_its_stop_token(replace(tokenizer.with_bos(options.bos), eos_id=eos_id))

    if options.bos:
        if tokenizer.bos_id is None:
            raise UserError(f"--bos: the tokenizer {name} has no BOS token")
        bos = tokenizer.engine.id_to_token(tokenizer.bos_id) or ""
        is_marker = tokenizer.is_chat_marker(bos) and tokenizer.template_bos_id is None
        require(
            not is_marker,
            f"the BOS of {name}, {bos}, begins a turn of a chat and no document; leave out --bos",
        )
    elif tokenizer.template_bos_id is not None:
        own = _describe_token(tokenizer, tokenizer.template_bos_id)
        warn(f"{name} begins a text with {own}; to go on from a model that has it, pass --bos")
    return tokenizer
