"""A tokenizer and its extras, as the files of a Hugging Face folder hold them."""

import json
from typing import Any

import tokenizers
from tokenizers import processors

from olmo_train.data.tokenizer import Tokenizer
from olmo_train.data.tokenizer_extras import TOKEN_ID_KEYS, token_text

# The part of Qwen's pattern that other tokenizers do not share.
_QWEN_SPLIT = r"""\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"""


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    pre_tokenizer = json.dumps(json.loads(tokenizer.text)["pre_tokenizer"])
    return json.dumps(_QWEN_SPLIT).strip('"') in pre_tokenizer


def tokenizer_json(tokenizer: Tokenizer) -> str:
    """Return tokenizer.json, edited if need be so that it adds a BOS exactly when training did."""
    bos_id = tokenizer.bos_id
    if tokenizer.extras.bos is None or bos_id == tokenizer.template_bos_id:
        return tokenizer.text
    engine = tokenizers.Tokenizer.from_str(tokenizer.text)
    if bos_id is None:
        engine.post_processor = processors.TemplateProcessing(single="$A", pair="$A $B:1")
    else:
        bos = engine.id_to_token(bos_id)
        engine.post_processor = processors.TemplateProcessing(
            [bos, "$A"],
            [bos, "$A", bos, "$B:1"],
            [(bos, bos_id)],
        )
    return engine.to_str()


def _keeps_its_own_eos(tokenizer: Tokenizer) -> bool:
    """Return whether the model keeps its own EOS. `--eos-id` replaces any but a chat model's."""
    return bool(tokenizer.extras.chat_template) or tokenizer.eos_id in tokenizer.extras.eos_ids


def token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the keys of config.json that name tokens."""
    ids = dict.fromkeys(TOKEN_ID_KEYS) | {"eos_token_id": tokenizer.eos_id}
    ids |= tokenizer.extras.token_ids
    if not _keeps_its_own_eos(tokenizer):
        ids["eos_token_id"] = tokenizer.eos_id
    if tokenizer.bos_id is not None:
        ids["bos_token_id"] = tokenizer.bos_id
    return ids


def generation_config(tokenizer: Tokenizer | None) -> dict[str, Any]:
    if tokenizer is None:
        return {"do_sample": False}
    named = {key: value for key, value in token_ids(tokenizer).items() if value is not None}
    config = {"do_sample": False, "pad_token_id": tokenizer.eos_id} | named
    config |= tokenizer.extras.generation
    if tokenizer.bos_id is not None:
        config["bos_token_id"] = tokenizer.bos_id
    stop_ids = tokenizer.stop_ids
    return config | {"eos_token_id": stop_ids if len(stop_ids) > 1 else tokenizer.eos_id}


def _settings_with_known_tokens(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the tokenizer's settings, less any named token that the vocabulary lacks.

    transformers would append such a token, and the model has no row for it.
    """
    given = tokenizer.extras.settings
    added = [token_text(token) for token in given.get("added_tokens_decoder", {}).values()]
    settings = {}
    for key, value in given.items():
        text = token_text(value) if key.endswith("_token") else None
        if not text or text in added or tokenizer.first_id(text) is not None:
            settings[key] = value
    return settings


def tokenizer_config(tokenizer: Tokenizer, context: int) -> dict[str, Any]:
    spell = tokenizer.engine.id_to_token
    settings = _settings_with_known_tokens(tokenizer)
    eos = None if tokenizer.eos_id is None else spell(tokenizer.eos_id)
    usual = {"eos_token": eos, "pad_token": eos, "clean_up_tokenization_spaces": False}
    settings = usual | {"model_input_names": ["input_ids", "attention_mask"]} | settings
    if not _keeps_its_own_eos(tokenizer):
        settings["eos_token"] = eos
    if tokenizer.bos_id is not None:
        settings |= {"bos_token": spell(tokenizer.bos_id), "add_bos_token": True}

    # The generic class takes tokenizer.json as training did. A model's own class may rebuild it.
    return settings | {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": context}
