"""Reads CSV and TSV as spreadsheets save them: with any usual delimiter, and perhaps a title above the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from harness.errors import UserError
from prepare.readers.formats import HEAD, MAX_RECORD, TOO_LONG, Broken, Row, Wanted, lines
from prepare.readers.text import Window

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)  # Excel's first line, which names the delimiter
NO_NAME = re.compile(r"^\d+$|[.?!。]$|(\S+ ){5}|.{60}")  # data, not a name: a number, a sentence or a long cell


@dataclass
class Layout:
    """How a table is written."""

    lines_above: int  # before the header: `sep=;`, titles and blank rows
    delimiter: str = ","
    space_after_delimiter: bool = False  # as in `id, text`
    quoted: bool = True  # otherwise a quote mark is text
    strict: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=self.space_after_delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=self.strict,
        )


@dataclass
class SampleRow:
    lines_above: int
    cells: list[str]
    filled: int  # how many of the cells are not blank


@dataclass
class Guess:
    """The header that a file would have with one delimiter."""

    delimiter: str
    header: SampleRow
    has_wanted_column: bool
    regularity: float  # the fraction of rows that have the commonest number of cells

    def score(self) -> tuple[bool, bool, float, int]:
        columns = len(self.header.cells)
        return self.has_wanted_column, columns > 1, self.regularity, columns


def sample_rows(head: str, delimiter: str) -> list[SampleRow]:
    """Returns those of the first rows that are not blank."""
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows = []
    lines_above = 0
    for cells in islice(reader, 50):
        filled = sum(1 for cell in cells if cell.strip())
        if filled:
            rows.append(SampleRow(lines_above, cells, filled))
        lines_above = reader.line_num
    return rows


def guess_header(rows: list[SampleRow], delimiter: str, wanted: Wanted) -> Guess:
    """Finds the header: the first row with the usual number of filled cells, or one near it with a wanted column."""
    widths = Counter(len(row.cells) for row in rows)
    usual_width = max(widths, key=lambda width: (widths[width], width))
    regularity = widths[usual_width] / len(rows)
    fills = Counter(row.filled for row in rows if len(row.cells) == usual_width)
    usual_fill = max(fills, key=lambda fill: fills[fill])
    first_full = next(row for row in rows if row.filled >= usual_fill)

    may_be_title = " " in "".join(first_full.cells)
    last_line = first_full.lines_above + (3 if may_be_title else 0)
    for row in [first_full, *rows[:12]]:
        if row.lines_above <= last_line and wanted(row.cells):
            return Guess(delimiter, row, has_wanted_column=True, regularity=regularity)
    first = first_full if is_header(first_full.cells, wanted) else rows[0]  # without a header, there is no title
    return Guess(delimiter, first, has_wanted_column=False, regularity=regularity)


def has_stray_quotes(table: str, layout: Layout) -> bool:
    try:
        list(layout.reader(io.StringIO(table)))
    except csv.Error as error:
        return "end of data" not in str(error)  # the sample may well end inside a quoted cell
    return False


def find_layout(head: str, wanted: Wanted) -> Layout:
    """Returns the layout that fits the start of a file best."""
    delimiters = DELIMITERS
    sample = head
    declaration = DECLARATION.match(head)
    if declaration:
        delimiters = declaration[1]
        sample = "\n" + head[declaration.end() :]  # a blank line in its place keeps the count of lines

    guesses = []
    for delimiter in delimiters:
        rows = sample_rows(sample, delimiter)
        if not rows:  # nothing but blank cells
            return Layout(lines_above=1 if declaration else 0, strict=False)
        guesses.append(guess_header(rows, delimiter, wanted))
    best = max(guesses, key=Guess.score)

    table = head.split("\n", best.header.lines_above)[-1]
    spaced = re.match(rf"[^\n]*\S{re.escape(best.delimiter)} ", table)
    delimiter = best.delimiter if len(best.header.cells) > 1 else NO_DELIMITER
    layout = Layout(best.header.lines_above, delimiter, space_after_delimiter=bool(spaced))
    if delimiter in ("\t", NO_DELIMITER) and has_stray_quotes(table, layout):  # these are often written unquoted
        return replace(layout, quoted=False)
    return layout


def table_lines(window: Window, name: str, lines_above: int) -> Iterator[str]:
    """Yields the lines from the header on, as the csv module takes them."""
    numbered = enumerate(lines(window), 1)
    for number, line in islice(numbered, lines_above, None):
        if isinstance(line, Broken):
            raise UserError(f"{name} line {number}: {line.cause}.\nSplit it, or save it as a text file.")
        yield line.lstrip("\ufeff\x1a") + "\n"  # joined files keep their BOMs, and DOS's end-of-file marks


def is_header(cells: list[str], wanted: Wanted) -> bool:
    """Returns False for a first row that is like any other: it has a number or a sentence, or --fields has numbers."""
    numbers = [str(index) for index in range(len(cells))]
    if wanted(cells) or cells == numbers:
        return True
    return not wanted(numbers) and not any(NO_NAME.search(cell.strip()) for cell in cells)


def column_names(cells: list[str], wanted: Wanted) -> list[str]:
    """Returns a name for each column, from the first row. With no header they are numbers, and no two are the same."""
    if not is_header(cells, wanted):
        return [str(index) for index in range(len(cells))]
    names: dict[str, None] = {}
    for index, cell in enumerate(cells):
        names[cell if cell.strip() and cell not in names else f"{cell}_{index}"] = None
    return list(names)


def csv_rows(window: Window, name: str, wanted: Wanted, tell: Callable[[str], None]) -> Iterator[Row]:
    """Yields each row below the header, as a dict by column name."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    layout = find_layout(window.peek(HEAD), wanted)
    if layout.lines_above:
        tell(f"{name}: left out what lies above its header in line {layout.lines_above + 1}")
    reader = layout.reader(table_lines(window, name, layout.lines_above))
    header: list[str] = []
    header_cells: list[str] = []  # the header row as it is written, if the table has one
    while True:
        number = layout.lines_above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "limit" in str(error):
                yield number, Broken(TOO_LONG)
            else:
                yield number, Broken("not valid CSV (a quoted cell is not closed where it should be)")
            continue

        is_blank = not any(map(str.strip, cells))
        # Joined tables repeat their header, and pasted ones end in a Markdown fence.
        if is_blank or cells in (header_cells, ["```"]):
            continue
        if not header:
            header = column_names(cells, wanted)
            if is_header(cells, wanted):
                header_cells = cells
                continue
        surplus = cells[len(header) :]
        if any(map(str.strip, surplus)):
            yield number, Broken(f"the row has {len(cells)} cells and the header {len(header)} (is a cell not quoted?)")
        else:
            padding = [""] * (len(header) - len(cells))
            yield number, dict(zip(header, cells + padding, strict=False))
