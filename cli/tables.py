"""Plain tables, the same in a terminal and in a file."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns are aligned left. A row of one cell is a heading, which may run across the others."""
    from rich.cells import cell_len

    full = [row for row in rows if len(row) > 1]
    widths = [max(map(cell_len, column)) for column in zip(*full, strict=True)]
    lines = [
        "   ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False))
        for row in rows
    ]
    return "\n".join(line.rstrip() for line in lines)


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
