"""Reads the records of JSON, CSV, Parquet and Arrow files, in bounded memory."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO

from olmo_train.base.errors import UserError, require
from olmo_train.data.prepare.arrow_values import as_written
from olmo_train.storage import Location

Records = Iterator[tuple[str, object]]  # where a record is, such as "line 3", and the record
_CHUNK_CHARS = 1 << 20
_NOT_SPACE = re.compile(r"[^ \t\n]")
# An array, or an object that is spread over lines.
_JSON_BY_VALUE = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[{"\]]|\{\s*\n\s*")')


class _JsonValues:
    """Parses a stream of JSON one value at a time. The json module needs all the text in memory."""

    def __init__(self, text: IO[str], max_chars: int) -> None:
        self._text = text
        self._max_chars = max_chars
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._position = 0
        self.line = 1

    def _read_more(self) -> bool:
        """Read on, and return whether there was more.

        The buffer doubles, to bound the re-parsing.
        """
        pending = self._buffer[self._position :]
        more = self._text.read(max(_CHUNK_CHARS, min(len(pending), self._max_chars - len(pending))))
        self._buffer = pending + more
        self._position = 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def peek(self) -> str:
        """Return the next character that is not white space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Consume `character` if it comes next, and return whether it did."""
        is_next = self.peek() == character
        if is_next:
            self._position += 1
        return is_next

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._position, error.pos)
                is_near_end = len(self._buffer) - error.pos < 16
                is_cut_short = error.msg.startswith("Unterminated") or is_near_end
                if is_cut_short and len(self._buffer) - self._position > self._max_chars:
                    raise ValueError(f"a record is longer than the limit of {self._max_chars >> 20} MiB") from None
                if not (is_cut_short and self._read_more()):
                    self.line = line
                    raise ValueError(f"it is not JSON ({error.msg})") from None
            else:
                self._move_to(end)
                return value


@dataclass
class RecordReader:
    file: Location
    fields: tuple[str, ...]  # the columns that are read of a table, which must have one of them
    max_bytes: int  # of a record
    on_bad_record: Callable[[str], None]  # If it returns, the record is skipped.

    @property
    def _too_long(self) -> str:
        return f"it is longer than the limit of {self.max_bytes >> 20} MiB"

    def json(self, stream: IO[bytes], head: bytes) -> Records:
        return self._json_values(stream) if _JSON_BY_VALUE.match(head) else self._json_lines(stream)

    def _json_lines(self, stream: IO[bytes]) -> Records:
        for number, line in enumerate(iter(lambda: stream.readline(self.max_bytes + 1), b""), 1):
            try:
                if len(line) > self.max_bytes:
                    while line and not line.endswith(b"\n"):
                        line = stream.readline(self.max_bytes)
                    raise ValueError(self._too_long)
                content = line.decode("utf-8-sig").strip()
                if not content:
                    continue
                record = json.loads(content)
            except UnicodeDecodeError:
                self.on_bad_record(f"{self.file}, line {number}: it is not UTF-8 text")
            except json.JSONDecodeError as error:
                self.on_bad_record(f"{self.file}, line {number}: it is not JSON ({error.msg})")
            except (ValueError, RecursionError) as error:
                self.on_bad_record(f"{self.file}, line {number}: {error}")
            else:
                yield f"line {number}", record

    def _json_values(self, stream: IO[bytes]) -> Records:
        """Yield each item of an array, or each object. A syntax error ends the file."""
        values = _JsonValues(io.TextIOWrapper(stream, encoding="utf-8-sig"), self.max_bytes)
        try:
            while values.peek():
                if not values.take("["):
                    yield f"line {values.line}", values.value()
                    continue
                number = 0
                while not values.take("]"):
                    if number and not values.take(","):
                        raise ValueError("it is not JSON (a comma or the array's end is missing)")
                    values.peek()
                    line = values.line
                    item = values.value()
                    number += 1
                    if isinstance(item, str):
                        item = {self.fields[0]: item}
                    yield f"line {line}, item {number}", item
        except UnicodeDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.file}, line {values.line}: {error}") from None

    def table(self, stream: IO[bytes], usual_delimiter: str) -> Records:
        """Yield the rows of a CSV or TSV file, split by the delimiter that reveals a wanted column."""
        text = io.TextIOWrapper(stream, encoding="utf-8-sig")

        def lines() -> Iterator[str]:
            for number, line in enumerate(iter(lambda: text.readline(self.max_bytes + 1), ""), 1):
                require(
                    len(line) <= self.max_bytes,
                    f"{self.file}, line {number}: {self._too_long}",
                )
                yield line

        csv.field_size_limit(self.max_bytes)
        rest = lines()
        numbered = ((number, line) for number, line in enumerate(rest) if line.strip(",;\t \n"))
        blank_lines, header = next(numbered, (0, ""))
        if not header:
            return
        delimiter, columns = self._find_columns(header, usual_delimiter)

        # Unless the header is padded, a space after the delimiter belongs to the text.
        is_padded = f"{delimiter} " in header
        rows = csv.reader(
            chain([header], rest),
            delimiter=delimiter,
            skipinitialspace=is_padded,
            strict=True,
        )
        line = blank_lines + 1
        try:
            width = len(next(rows))
            line += 1
            for row in rows:
                is_blank = not "".join(row).strip()
                if len(row) == width and not is_blank:
                    yield f"line {line}", {field: row[column] for field, column in columns.items()}
                elif not is_blank:
                    self.on_bad_record(f"{self.file}, line {line}: it has {len(row)} fields, and the header {width}")
                line = blank_lines + rows.line_num + 1
        except csv.Error as error:
            hint = 'a field that begins with " must end with one, and double those inside it'
            raise UserError(f"{self.file}, line {line}: the row cannot be read ({error}); {hint}") from None

    def _find_columns(self, header: str, usual_delimiter: str) -> tuple[str, dict[str, int]]:
        """Return the delimiter, and each field's column. Letter case counts only to break a tie."""
        headers = {}
        for delimiter in ",;\t|":
            cells = next(csv.reader([header], delimiter=delimiter))
            headers[delimiter] = [cell.strip() for cell in cells]

        for delimiter in (usual_delimiter, *headers):
            names = headers[delimiter]
            lowered = [name.lower() for name in names]
            columns = {}
            for field in self.fields:
                found = [number for number, name in enumerate(names) if name == field]
                if not found:
                    found = [number for number, name in enumerate(lowered) if name == field.lower()]
                require(len(found) <= 1, f"{self.file} has {len(found)} columns named {field!r}")
                if found:
                    columns[field] = found[0]
            if columns:
                return delimiter, columns
        raise self._no_column(max(headers.values(), key=len))

    def _no_column(self, names: list[str]) -> UserError:
        wanted = " or ".join(map(repr, self.fields[:4]))  # The others alone make no conversation.
        if len(self.fields) == 1:
            wanted += " (--text-field)"
        return UserError(f"{self.file} has no column {wanted}, only {', '.join(names):.200}")

    def columnar(self, raw: IO[bytes], kind: str) -> Records:
        """Yield the rows of a file of the kind "parquet" or "arrow"."""
        import pyarrow.ipc
        import pyarrow.parquet

        is_arrow_file = raw.read(6) == b"ARROW1"  # `save_to_disk` writes the other form, a stream.
        raw.seek(0)
        try:
            if kind == "parquet":
                table = pyarrow.parquet.ParquetFile(raw, buffer_size=8 << 20, pre_buffer=False)
                schema = table.schema_arrow
                present = [field for field in self.fields if field in schema.names]
                batches = table.iter_batches(256, columns=present, use_threads=False)
            elif is_arrow_file:
                table = pyarrow.ipc.open_file(raw)
                schema = table.schema
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(raw)
                schema = batches.schema

            present = [field for field in self.fields if field in schema.names]
            if not present:
                raise self._no_column(schema.names)
            rows = (row for batch in batches for row in batch.select(present).to_pylist())
            types = {field: schema.field(field).type for field in present}
            for number, row in enumerate(rows, 1):
                record = {field: as_written(row[field], types[field]) for field in present}
                yield f"row {number}", record
        except pyarrow.ArrowException as error:
            raise UserError(f"{self.file} is not a readable {kind.capitalize()} file: {error}") from None
