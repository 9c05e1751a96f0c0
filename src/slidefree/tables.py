"""Tables as spreadsheets save them. Every cell stays text until a number is asked for."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slidefree.errors import InputError, reading

DELIMITERS = ",;\t|"
NOTHING = ("", "na", "n/a", "nan", "none", "null", "-", "#n/a")
FORMULA = r"'*\s*[-=+@]|[\t\r]"  # How text starts that a spreadsheet would run. We write it behind an apostrophe.


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: Mapping[str, str]
    decimal_mark: str | None  # As the table's unambiguous numbers show it.

    def __getitem__(self, column: str) -> str:
        """The cell's text, empty if the table lacks the column."""
        return self.cells.get(column, "")

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}")

    def number(self, column: str) -> float:
        text = self[column].replace("−", "-")
        grouped = re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,])\d{3}", text)
        if grouped and grouped[1] != self.decimal_mark:
            raise self.error(f"{column} is {text!r}, which could be read two ways. Write it with no thousands mark.")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is {text!r}. Write a plain number, with no unit or thousands mark.")
        return value

    def optional_number(self, column: str) -> float | None:
        return None if self[column].casefold() in NOTHING else self.number(column)

    def file(self, column: str) -> Path | None:
        """A path, which counts from the table's folder and may use Windows' separators."""
        return (
            self.path.parent / Path(self[column].strip('"').replace("\\", "/")).expanduser() if self[column] else None
        )


def _column_name(text: str) -> str:
    """`Fixed X`, `fixed-x` and `fixed_x` are one name, and `H&E` is `he`."""
    return "_".join(re.findall(r"[^\W_]+", text.casefold().replace("&", "").replace("μ", "u")))


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    marks = {found[1] for cell in cells if (found := re.fullmatch(r"[-+]?\d+([.,])(\d{1,2}|\d{4,})", cell))}
    if not marks and delimiter != ";":  # Semicolons go with the regions that write a decimal comma.
        return "."
    return marks.pop() if len(marks) == 1 else None


def _header(cells: list[str], aliases: Mapping[str, str]) -> list[str]:
    names = [_column_name(cell) for cell in cells]
    for column, pattern in aliases.items():
        if column not in names:
            names = [column if re.fullmatch(pattern, name) else name for name in names]
    return names


def _text(cell: str) -> str:
    return re.sub(f"^'(?={FORMULA})", "", cell.strip())


def read_table(path: Path, required: Sequence[str], aliases: Mapping[str, str] | None = None) -> list[Row]:
    """The rows under the first line that names all the `required` columns.

    Args:
        aliases: For some columns, a pattern of the other names that count where the table lacks this one.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. In the spreadsheet, save it as 'CSV UTF-8'.") from None
    for delimiter in DELIMITERS:
        with reading(path):
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            lines = [(reader.line_num, list(map(_text, cells))) for cells in reader if "".join(cells).strip()]
        for start, (_, header) in enumerate(lines):
            if set(required) <= set(names := _header(header, aliases or {})):
                # Joined files repeat their header.
                body = [line for line in lines[start:] if _header(line[1], aliases or {}) != names]
                return _rows(path, names, body, delimiter)
    raise InputError(f"{path}: no line names the columns {', '.join(required)}. Add a header with them.")


def _rows(path: Path, names: list[str], lines: list[tuple[int, list[str]]], delimiter: str) -> list[Row]:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}: has two columns that count as {repeated[0]}. Remove or rename one.")
    mark, rows = _decimal_mark((cell for _, cells in lines for cell in cells), delimiter), []
    for line, cells in lines:
        row = Row(path, line, dict(zip(names, cells, strict=False)), mark)
        if any(cells[len(names) :]):
            raise row.error(f"has more cells than the header. Put quotes around a cell that holds {delimiter!r}.")
        rows.append(row)
    if not rows:
        raise InputError(f"{path}: has a header and no rows. Add them.")
    return rows


def write_table(path: Path, rows: Sequence[Mapping[str, object]], columns: Sequence[str] | None = None) -> None:
    """The columns are by default all that any row has."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell

    columns = columns or list({name: None for row in rows for name in row})
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(inert, line) for line in [columns, *(map(row.get, columns) for row in rows)])
