"""The report's tables."""

from html import escape
from typing import Any


def text_of(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, list):
        rest = f" and {len(value) - 10} more" if len(value) > 10 else ""
        return ", ".join(map(str, value[:10])) + rest
    return str(value)


def _row(heading: str, values: list[Any]) -> str:
    cells = "".join(f"<td>{escape(text_of(value))}</td>" for value in values)
    return f"<tr><th>{escape(heading)}</th>{cells}</tr>"


def table(headings: list[str], rows: dict[str, list[Any]]) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(_row(heading, values) for heading, values in rows.items())
    return f'<div class="table"><table><tr><th></th>{head}</tr>{body}</table></div>'
