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


def read_table(path: Path, required: Sequence[str]) -> list[Row]:
    """The rows under the first line that names all the `required` columns."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. In the spreadsheet, save it as 'CSV UTF-8'.") from None
    for delimiter in DELIMITERS:
        with reading(path):
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
        for start, (_, header) in enumerate(lines):
            if set(required) <= set(names := [_column_name(cell) for cell in header]):
                return _rows(path, names, lines[start + 1 :], delimiter)
    raise InputError(f"{path}: no line names the columns {', '.join(required)}. Add a header with them.")


def _rows(path: Path, names: list[str], lines: list[tuple[int, list[str]]], delimiter: str) -> list[Row]:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}: has two columns called {repeated[0]}. Remove or rename one.")
    mark, rows = _decimal_mark((cell for _, cells in lines for cell in cells), delimiter), []
    for line, cells in lines:
        row = Row(path, line, dict(zip(names, cells, strict=False)), mark)
        if any(cells[len(names) :]):
            raise row.error(f"has more cells than the header. Put quotes around a cell that holds {delimiter!r}.")
        if [_column_name(cell) for cell in cells] != names:  # Joined files repeat their header.
            rows.append(row)
    if not rows:
        raise InputError(f"{path}: has a header and no rows. Add them.")
    return rows


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
