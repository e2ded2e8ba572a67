"""Tokens that are added or renamed outside tokenizer.json, other scripts, and text from a stream of tokens."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer

from olmo_train import UserError
from olmo_train.data.tokenizer import Tokenizer, check_same_tokenizer, load_tokenizer, train_bpe, with_extras_of
from olmo_train.inference.text_stream import TextStream
from tests.support.chats import write_chat_tokenizer


def change_settings(folder, **changes):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def numbered(tokens, **flags):
    return {str(index): {"content": text, "normalized": False} | flags for index, text in tokens.items()}


@pytest.mark.parametrize(
    ("settings", "older_file"),
    [
        ({"added_tokens_decoder": numbered({259: "<plan>", 260: "</plan>"}, special=False)}, None),
        ({"added_tokens_decoder": numbered({300: "</plan>", 280: "<plan>"}, special=True)}, None),
        ({"added_tokens_decoder": numbered({258: "<|im_end|>"}, special=True, rstrip=True)}, None),
        ({"additional_special_tokens": ["<plan>", "</plan>"], "pad_token": "<pad>"}, None),
        ({"extra_special_tokens": ["<plan>"]}, None),
        ({"eos_token": "</plan>"}, None),
        ({}, {"</plan>": 260, "<plan>": 259}),
    ],
)
def test_tokens_that_tokenizer_json_lacks_get_the_ids_of_transformers(tmp_path, settings, older_file):
    folder = write_chat_tokenizer(tmp_path / "tokenizer")
    text = "<plan>a</plan><|im_end|> b"
    before = load_tokenizer(str(folder)).encode_prompt(text, False)
    change_settings(folder, **settings)
    if older_file:
        (folder / "added_tokens.json").write_text(json.dumps(older_file))

    ours = load_tokenizer(str(folder))
    theirs = AutoTokenizer.from_pretrained(folder)
    assert before != ours.encode_prompt(text, False) == theirs(text)["input_ids"]
    assert (ours.vocab_size, ours.eos_id) == (len(theirs), theirs.eos_token_id)


def test_settings_that_repeat_tokenizer_json_leave_it_as_it_is(tmp_path):
    folder = write_chat_tokenizer(tmp_path / "tokenizer")
    change_settings(folder, added_tokens_decoder=numbered({257: "<|im_start|>"}, special=True, lstrip=False))
    assert load_tokenizer(str(folder)).text == (folder / "tokenizer.json").read_text()


def with_markers(*markers):
    engine = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").text)
    engine.add_special_tokens(list(markers))
    return Tokenizer(engine.to_str(), 256)


@pytest.mark.parametrize("spare", ["<|reserved_special_token_{}|>", "<unused{}>", "[control_{}]"])
def test_renamed_spare_tokens_keep_their_new_names_whichever_side_has_them(capsys, spare):
    base = with_markers(spare.format(0), spare.format(1))
    base.extras.settings["pad_token"] = spare.format(1)
    chat = with_markers("<|user|>", "<|done|>")
    for model, data in [(base, chat), (chat, base)]:
        check_same_tokenizer(data, model, "the model")
        assert "id 258 is" in capsys.readouterr().err
        merged = with_extras_of(model, data)
        assert (merged.text, merged.extras.token("pad")) == (chat.text, "<|done|>")


def test_tokens_that_change_places_or_meanings_are_refused_by_id():
    with pytest.raises(UserError, match="id 257 is '<a>' here and '<b>' there"):
        check_same_tokenizer(with_markers("<a>", "<b>"), with_markers("<b>", "<a>"), "the model")
    with pytest.raises(UserError, match="another tokenizer"):
        check_same_tokenizer(train_bpe(["ab ab"], 258), train_bpe(["cd cd"], 258), "the model")


@pytest.mark.parametrize(
    "words", ["किताब लिखना सुनिए", "புத்தகம் தமிழ் வீடு", "หนังสือ น้ำ ที่นี่", "می\u200cروم كِتَاب", "e\u0301te\u0301 ole\u0301"]
)
def test_bpe_keeps_marks_with_their_letters(words):
    text = "".join(f" {word}" for word in random.Random(0).choices(words.split(), k=100))
    tokenizer = train_bpe([text], 500)
    [ids] = tokenizer.encode([text])
    assert len(ids) == 100 and tokenizer.decode(ids.tolist()) == text


def test_bpe_splits_text_without_marks_as_gpt_2_does():
    text = "".join(random.Random(0).choices(["it", "'s", " ", "\n", "é", "模", "12", "?!", "_", "\t"], k=2000))
    ours = train_bpe(["a"], 257).engine.pre_tokenizer
    theirs = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)


def with_byte_fallback():
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "x": 257, "▁x": 258}
    engine = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "x")], byte_fallback=True))
    engine.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    engine.decoder = decoders.Sequence(steps)
    return Tokenizer(engine.to_str(), None)


@pytest.mark.parametrize("tokenizer", [with_byte_fallback(), with_markers("<a>", "<b>")], ids=["fallback", "bytes"])
def test_streamed_text_is_the_decoded_text_whatever_bytes_come(tokenizer):
    chance = random.Random(0)
    pieces = [list("é".encode()), list("模".encode()), [0x80], [0xE6], [65], [256], [257], [258]]
    for _ in range(300):
        tokens = [token for piece in chance.choices(pieces, k=8) for token in piece]
        stream = TextStream(tokenizer, [257])
        text = "".join(map(stream.add, tokens)) + stream.rest()
        assert tokenizer.decode([257]) + text == tokenizer.decode([257, *tokens])


def test_a_stray_byte_does_not_spoil_the_prompts_last_character():
    stream = TextStream(with_byte_fallback(), list("é".encode()))
    assert stream.add(0x80) + stream.add(257) == "\ufffdx"
