import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
import tokenizers
import zstandard
from tokenizers import models, normalizers, pre_tokenizers, trainers

from olmo_train.data.files.tokens import open_token_files
from olmo_train.data.prepare import command as prepare
from olmo_train.data.prepare import documents, records
from olmo_train.data.tokenizer import tokenizer_of
from olmo_train.interop.hf.tokenizer import generation_config, tokenizer_config
from olmo_train.storage import locate
from tests.support.ranks import ROOT

_chance = random.Random(0)
WORDS = ["".join(_chance.choices("abcdeé模🙂", k=_chance.randint(1, 6))) for _ in range(300)] + ["\n", "\n\n", " ", "."]
WORDS += [",", '"', "\t", ";", "\\", "]"]
DOCUMENTS = [" ".join(_chance.choices(WORDS, k=_chance.randint(1, 200))) for _ in range(200)]
JSONL = "".join(json.dumps({"id": "x", "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS).encode()
BOM = b"\xef\xbb\xbf"


def as_bytes(texts):
    return [token for text in texts for token in (*text.encode(), 256)]


def tokens_in(folder, dtype=np.uint16):
    return [int(token) for file in (locate(folder) / "*.npy").glob() for token in np.frombuffer(file.read(), dtype)]


@pytest.fixture
def run(cli, tmp_path):
    """Writes one input and prepares it into `out`."""

    def run(name, content, *options, code=0):
        (tmp_path / name).write_bytes(content)
        return cli("prepare", tmp_path / name, "--tokenizer", "bytes", "--out", tmp_path / "out", *options, code=code)

    return run


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), sink := pyarrow.BufferOutputStream(), row_group_size=64)
    return sink.getvalue().to_pybytes()


def arrow(texts, new_writer):
    table, sink = pyarrow.table({"id": range(len(texts)), "text": texts}), io.BytesIO()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=64)
    return sink.getvalue()


def table(header=("id", "text"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *enumerate(DOCUMENTS)])
    return text.getvalue().encode()


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", JSONL)
    return file.getvalue()


TAR = tarfile.TarInfo("a.jsonl").tobuf()
RECORDS = [{"id": [-1.5e3, None, True], "text": text} for text in DOCUMENTS]
FORMS = {
    "a.jsonl.bz2": bz2.compress(JSONL[:999]) + bz2.compress(JSONL[999:]),
    "a.jsonl.XZ": lzma.compress(JSONL),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json.gz": gzip.compress(BOM + json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode()),
    "strings.json": json.dumps(DOCUMENTS, ensure_ascii=False).encode(),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "a.csv": table(),
    "a.tsv.gz": gzip.compress(table(delimiter="\t")),
    "excel.CSV": BOM + b";\r\n" + table(["ID", "Text "], delimiter=";", lineterminator="\n").replace(b"\n", b"\r\n"),
    "blank-rows.csv": table(quoting=csv.QUOTE_ALL) + b",\r\n\r\n",
    "stream.arrow": arrow(DOCUMENTS, pyarrow.ipc.new_stream),
    "file.feather": arrow(DOCUMENTS, pyarrow.ipc.new_file),
    "a.jsonl": JSONL,
    "A.JSONL": BOM + JSONL.replace(b"\n", b"\r\n\r\n").rstrip(),
    "a.json.gz": gzip.compress(JSONL[:999]) + gzip.compress(JSONL[999:]),
    "A.JSONL.ZST": zstandard.compress(BOM + JSONL[:999]) + zstandard.compress(JSONL[999:]),
    "a.Parquet": parquet(DOCUMENTS),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_records_gives_the_same_tokens(run, tmp_path, name):
    assert "in 200 documents" in run(name, FORMS[name]).out
    assert tokens_in(tmp_path / "out") == as_bytes(DOCUMENTS)


@pytest.mark.parametrize("size", [1, 7, 50, 333])
def test_an_array_is_read_alike_wherever_its_chunks_end(run, tmp_path, monkeypatch, size):
    monkeypatch.setattr(records, "_CHUNK_CHARS", size)
    run("a.json", json.dumps(RECORDS, indent=size % 2 or None).encode())
    assert tokens_in(tmp_path / "out") == as_bytes(DOCUMENTS)


@pytest.mark.parametrize("name", ["a.txt", "A.TXT.GZ", "no-suffix"])
def test_a_text_file_is_one_document_with_its_blank_lines(run, tmp_path, name):
    text = "\n\n".join(DOCUMENTS * 2) + "<|endoftext|>\n"
    saved = BOM + text.replace("\n", "\r\n").encode()
    run(name, gzip.compress(saved) if "GZ" in name else saved, "--no-special-tokens")
    assert tokens_in(tmp_path / "out") == as_bytes([text])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "empty"),
        ("a.jsonl", b"\n\n", "empty"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", JSONL.decode().encode("utf-16"), "UTF-16"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3: it is not JSON"),
        ("a.jsonl", b'{"content": "a"}', "line 1: it has no text in the field 'text'"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b'{"text": "' + b"a" * (2 << 20) + b'"}', "line 1: it is longer than the limit of 1 MiB"),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-100], "damaged"),
        ("a.jsonl.zst", zstandard.compress(JSONL)[:-100], "damaged"),
        ("a.parquet", parquet(["a", None]), "row 2"),
        ("a.parquet", b"text", "not a readable Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        ("a.arrow", FORMS["stream.arrow"][:-500], "damaged"),
        ("a.jsonl.bz2", FORMS["a.jsonl.bz2"][:-100], "damaged"),
        ("a.jsonl.xz", JSONL, "damaged"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b",,}]', "line 3: it is not JSON"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "the array's end is missing"),
        ("a.json", b'[{"text": "a"},\n{"body": "b"}]', "line 2, item 2: it has no text"),
        ("a.json", b'{\n "data": [{"text": "a"}]\n}', "its fields are data"),
        ("a.json", b'["' + b"a" * (3 << 20) + b'"]', "longer than the limit of 1 MiB"),
        ("a.csv", b"id,body\n1,a\n", "no column 'text' (--text-field), only id, body"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "line 4: it has 3 fields, and the header 2"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\tb\n', "line 2: the row cannot be read"),
        ("a.csv", b"text\n" + b"a" * (2 << 20), "line 2: it is longer than the limit of 1 MiB"),
        ("a.zip", zipped(), "a zip archive"),
        ("a.tar", TAR, "a tar archive"),
        ("a.tgz", gzip.compress(TAR), "a tar archive"),
        ("a.jsonl", gzip.compress(JSONL), "compressed with gzip"),
        ("a.pdf", b"%PDF-1.4\n", "a PDF document"),
        ("a.bin", bytes(range(256)), "a binary file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_costs_no_earlier_output(run, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(documents, "MAX_LINE_BYTES", 1 << 20)
    error = run(name, content, code=2).err
    assert name in error and message in error and not list(tmp_path.glob("out/*.npy"))
    run("good.txt", b"good")
    run(name, content, "--overwrite", code=2)
    assert tokens_in(tmp_path / "out") == as_bytes(["good"])


def test_a_table_with_a_space_after_each_comma_is_read_without_them(run, tmp_path):
    run("a.csv", b'id, text\n1, a\n2, "b, c"\n')
    assert tokens_in(tmp_path / "out") == as_bytes(["a", "b, c"])


def test_bad_records_are_skipped_on_request(run, tmp_path):
    result = run("a.jsonl", b'{"body": "a"}\n[\n{"body": 1}\n{"body": "b"}', "--text-field=body", "--skip-bad-records")
    assert "line 2" in result.err and "Skipped 2" in result.out and tokens_in(tmp_path / "out") == as_bytes("ab")


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


CARD = b"---\npretty_name: Mine\n---\n# A dataset\n"


@pytest.mark.parametrize("pattern", ["", "/**"])
@pytest.mark.parametrize(
    ("data", "others"),
    [
        ({"data/a.jsonl": b'{"text": "a"}'}, {"README.md": b"# Data", "LICENSE": b"MIT", "dataset_info.json": b"{}"}),
        ({"data/a.txt": b"a"}, {"README.md": CARD, "load.py": b"pass", "figure.png": b"\x89PNG"}),
        ({"README.md": b"a", "build.py": b"b", "license.txt": b"c"}, {"logo.jpg": b"\xff\xd8\xff"}),
    ],
)
def test_a_folder_gives_its_data_and_lists_the_rest(cli, tmp_path, data, others, pattern):
    write_files(tmp_path / "in", data | others)
    said = cli("prepare", f"{tmp_path}/in{pattern}", "--tokenizer=bytes", "--out", tmp_path / "out").out
    assert tokens_in(tmp_path / "out") == as_bytes("abc"[: len(data)])
    assert said.count("Passed over") == len(others) and all(f"in/{name}" in said for name in others)


def test_a_file_that_is_named_is_always_read(cli, tmp_path):
    write_files(tmp_path / "in", {"README.md": CARD, "a.txt": b"a"})
    result = cli("prepare", tmp_path / "in", tmp_path / "in/README.md", "--tokenizer=bytes", "--out", tmp_path / "out")
    assert tokens_in(tmp_path / "out") == as_bytes(["a", CARD.decode()])
    assert "Passed over" not in result.out and "a dataset's card" in result.err


def test_what_the_datasets_package_saves_is_read_without_its_caches(cli, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"test": DOCUMENTS[:9], "train": DOCUMENTS[9:]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()})
    saved.save_to_disk(tmp_path / "in", num_shards={"test": 1, "train": 3})
    datasets.load_from_disk(tmp_path / "in").map(lambda row: {"text": row["text"].upper()})
    result = cli("prepare", tmp_path / "in", "--tokenizer=bytes", "--out", tmp_path / "out")
    assert tokens_in(tmp_path / "out") == as_bytes(DOCUMENTS[9:])
    assert "train/cache-" in result.out and "in a held-out split" in result.out
    cli("prepare", tmp_path / "in/test", "--tokenizer=bytes", "--out", tmp_path / "test")
    assert tokens_in(tmp_path / "test") == as_bytes(DOCUMENTS[:9])


def test_special_tokens_in_a_record_are_text_unless_asked_for(run, tmp_path):
    record = b'{"text": "a<|endoftext|>b"}'
    assert "ends with <|endoftext|> (id 256)" in run("a.jsonl", record).out
    assert tokens_in(tmp_path / "out") == as_bytes(["a<|endoftext|>b"])
    run("a.jsonl", record, "--special-tokens", "--overwrite")
    assert tokens_in(tmp_path / "out") == as_bytes("ab")


@pytest.mark.parametrize("options", [[], ["--skip-bad-records"], ["--tokenizer=bpe"], ["--validation=0.5"]])
def test_a_text_file_that_spells_the_eos_needs_the_user_to_say_what_it_means(run, tmp_path, monkeypatch, options):
    monkeypatch.setattr(documents, "PASSAGE_CHARS", 7)
    error = run("a.txt", b"one<|endoftext|>" * 30, *options, code=2).err
    assert "a.txt has <|endoftext|> 30 time" in error
    assert all(option in error for option in ("--separator", "--special-tokens", "--no-special-tokens"))
    assert not list(tmp_path.glob("out/*.npy"))


@pytest.mark.parametrize("size", [1, 5, 14, 200, 1 << 16])
def test_a_separator_gives_the_documents_wherever_the_chunks_end(run, tmp_path, monkeypatch, size):
    monkeypatch.setattr(documents, "PASSAGE_CHARS", size)
    texts = [f"<|{text}" for text in DOCUMENTS[:20]]
    chance = random.Random(size)
    saved = "".join(text + chance.choice(["<|sep|>", "<|sep|>\n", "<|sep|>\n<|sep|>\n"]) for text in texts)
    assert "in 20 documents" in run("a.txt", saved.encode(), "--separator=<|sep|>").out
    assert tokens_in(tmp_path / "out") == as_bytes(texts)


def test_the_readmes_first_command_reads_the_manual(cli, tmp_path):
    """It is refused if a page spells the end-of-text token."""
    pages = sorted(ROOT.glob("docs/*.md"))
    assert f"in {len(pages)} documents" in cli("prepare", *pages, "--tokenizer", "bytes", "--out", tmp_path).out


UNREADABLE = {
    "paper.PDF": b"%PDF-1.4\n",
    "deep/old.txt": b"a" * 200_000 + "é".encode("latin-1"),
    "deep/cut.txt.gz": gzip.compress(JSONL)[:-9],
    "prices.csv": b"item,price\na,1\n",
}


def test_files_that_cannot_be_read_are_skipped_whole_on_request(cli, tmp_path):
    write_files(tmp_path / "in", UNREADABLE | {"a.txt": b"a", "z.md": b"z"})
    command = ("prepare", tmp_path / "in", "--tokenizer=bytes", "--out", tmp_path / "out")
    cli(*command, code=2)
    result = cli(*command, "--skip-bad-records")
    assert tokens_in(tmp_path / "out") == as_bytes("az")
    assert "Skipped 4 files" in result.out and all(name in result.err for name in UNREADABLE)


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        (["*.PDF"], "abc"),
        (["*.pdf", "old"], "ac"),
        (["**/*.pdf", "old/deep/"], "ac"),
        (["*.pdf", "./in/old/**", "c.*"], "a"),
        (["*.pdf", "test_*"], "abc"),  # pytest's folder, above the input, has such a name.
    ],
)
@pytest.mark.parametrize("given", ["in", "in/**"])
def test_exclude_leaves_out_files_and_folders(cli, tmp_path, given, patterns, left):
    write_files(tmp_path / "in", {"a.txt": b"a", "old/deep/b.txt": b"b", "older/c.txt": b"c", "x.pdf": b"%PDF-1"})
    options = [f"--exclude={pattern}" for pattern in patterns]
    result = cli("prepare", tmp_path / given, *options, "--tokenizer=bytes", "--out", tmp_path / "out")
    assert tokens_in(tmp_path / "out") == as_bytes(left)
    assert ("test_* matches no file" in result.err) == ("test_*" in patterns)


def instruct_tokenizer(folder, specials, eos, template="{{ messages }}{{ eos_token }}"):
    engine = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a"))
    engine.add_special_tokens(specials)
    folder.mkdir()
    engine.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos, "chat_template": template}))
    return f"--tokenizer={folder}"


@pytest.mark.parametrize(
    ("end_of_text", "end_of_turn"),
    [("<|endoftext|>", "<|im_end|>"), ("<|end_of_text|>", "<|eot_id|>"), ("<eos>", "<done|>")],
)
def test_under_an_instruct_tokenizer_documents_end_with_the_end_of_text(run, tmp_path, end_of_text, end_of_turn):
    run("a.txt", b"a", instruct_tokenizer(tmp_path / "t", [end_of_turn, end_of_text], end_of_turn))
    assert tokens_in(tmp_path / "out") == [0, 2]

    saved = tokenizer_of(open_token_files([f"{tmp_path}/out/*.npy"], None, 3))
    assert saved.eos_id == 2  # Document masking cuts there.
    assert saved.stop_ids == generation_config(saved)["eos_token_id"] == [1, 2]
    assert tokenizer_config(saved, 8)["eos_token"] == saved.named_tokens["eos_token"] == end_of_turn


def test_an_instruct_tokenizer_with_no_end_of_text_needs_an_eos_id(run, tmp_path):
    tokenizer = instruct_tokenizer(tmp_path / "t", ["<|im_end|>"], "<|im_end|>")
    assert "--eos-id" in run("a.txt", b"a", tokenizer, code=2).err
    run("a.txt", b"a", tokenizer, "--eos-id=1")
    assert tokens_in(tmp_path / "out") == [0, 1]


def test_each_document_gets_one_bos_however_long_it_is(run, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PASSAGE_CHARS", 200)
    assert "has no BOS" in run("a.jsonl", JSONL, "--bos", code=2).err
    said = run("a.jsonl", JSONL, "--bos", "--tokenizer=bpe", "--vocab-size=400").out
    engine = tokenizers.Tokenizer.from_file(f"{tmp_path}/out/tokenizer.json")
    assert "begins with <|beginoftext|> (id 1) and ends with <|endoftext|> (id 0)" in said
    assert tokens_in(tmp_path / "out") == [token for text in DOCUMENTS for token in (1, *engine.encode(text).ids, 0)]


def test_output_from_other_input_is_replaced_only_on_request(run, tmp_path):
    run("a.jsonl", JSONL, "--validation=0.2")
    assert "--overwrite" in run("b.txt", b"b", code=2).err
    run("b.txt", b"b", "--overwrite")
    assert tokens_in(tmp_path / "out") == as_bytes("b") and not list(tmp_path.glob("out/validation/*.npy"))


def test_validation_holds_whole_documents(run, tmp_path):
    run("a.jsonl", JSONL, "--validation=0.2")
    train, held = (tokens_in(tmp_path / folder) for folder in ("out", "out/validation"))
    held_out = [bytes(part[:-1].tolist()).decode() for part in np.split(held, np.flatnonzero(np.equal(held, 256)) + 1)]
    assert 20 < len(held_out) < 60 and train == as_bytes(text for text in DOCUMENTS if text not in held_out)


def test_validation_of_a_single_text_is_its_tail(run, tmp_path):
    text = "\n".join(DOCUMENTS * 3)
    run("a.txt", text.encode(), "--validation=0.1")
    assert tokens_in(tmp_path / "out") == as_bytes([text[: int(len(text) * 0.9)]])
    assert tokens_in(tmp_path / "out/validation") == as_bytes([text[int(len(text) * 0.9) :]])


def trained(kind):
    engine = tokenizers.Tokenizer(models.BPE())
    if kind == "sentencepiece":
        engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        engine.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    else:
        engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space")
    engine.train_from_iterator(DOCUMENTS, trainers.BpeTrainer(vocab_size=600, special_tokens=["</s>"]))
    return engine


@pytest.mark.parametrize("kind", ["byte level", "prefix space", "sentencepiece"])
def test_a_long_text_in_pieces_gives_the_tokens_of_the_whole(run, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(documents, "PASSAGE_CHARS", 200)
    engine, text = trained(kind), "\n".join(DOCUMENTS)
    expected = [*engine.encode(text).ids, engine.token_to_id("</s>")]
    engine.enable_truncation(8)
    engine.save(str(tmp_path / "t.json"))
    run("a.txt", text.encode(), "--tokenizer", tmp_path / "t.json")
    assert tokens_in(tmp_path / "out") == expected


def test_a_large_vocabulary_gets_uint32(run, tmp_path):
    engine = tokenizers.Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    engine.save(str(tmp_path / "t.json"))
    assert "--eos-id" in run("a.txt", b"w69999", "--tokenizer", tmp_path / "t.json", code=2).err
    run("a.txt", b"w69999", "--tokenizer", tmp_path / "t.json", "--eos-id=1")
    assert tokens_in(tmp_path / "out", np.uint32) == [69_999, 1]


def test_a_trained_tokenizer_gives_the_same_bytes_at_any_worker_count_and_reaches_the_checkpoint(lab, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(JSONL)
    for workers in "13":
        options = ["--tokenizer=bpe", "--vocab-size=500", "--workers", workers, "--out", tmp_path / workers]
        subprocess.run([sys.executable, "-m", "olmo_train", "prepare", tmp_path / "a.jsonl", *options], check=True)
    one, three = ({file.name: file.read_bytes() for file in (tmp_path / workers).iterdir()} for workers in "13")
    assert one == three
    run = lab.train("run", f"data.paths={tmp_path}/1/*.npy", "data.dtype=null", "model.vocab_size=500")
    engine = tokenizers.Tokenizer.from_file(f"{run}/step12/tokenizer.json")
    assert engine.decode(tokens_in(tmp_path / "1")) == "".join(DOCUMENTS) and engine.get_vocab_size() == 500


def test_a_second_run_does_only_what_is_missing(cli, tmp_path, monkeypatch):
    for name, size in {"PART_BYTES": 1, "BATCH_CHARS": 10_000, "SHARD_BATCHES": 2}.items():
        monkeypatch.setattr(prepare, name, size)
    (tmp_path / "in/deep").mkdir(parents=True)
    for name in ("a.jsonl", "deep/b.jsonl"):
        (tmp_path / "in" / name).write_bytes(JSONL)
    command = ("prepare", tmp_path / "in", "--tokenizer=bytes", "--out", tmp_path / "in/out")
    first, files = cli(*command).out, sorted(tmp_path.glob("in/out/*.npy"))
    for file in files:
        os.utime(file, (0, 0))
    files[1].unlink()
    files[-2].with_suffix(".npy.json").unlink()
    assert cli(*command).out == first and tokens_in(tmp_path / "in/out") == as_bytes(DOCUMENTS * 2)
    assert len(files) > 6 and [file for file in files if file.stat().st_mtime] == [files[1], files[-2]]


def test_input_and_output_may_be_on_s3(cli, s3):
    for name in ("A.JSONL.ZST", "a.Parquet"):
        s3.client.put_object(Bucket=s3.bucket, Key=f"text/{name}", Body=FORMS[name])
    cli("prepare", f"{s3.url}/text", "--tokenizer=bytes", "--out", f"{s3.url}/tokens")
    assert tokens_in(f"{s3.url}/tokens") == as_bytes(DOCUMENTS * 2)
