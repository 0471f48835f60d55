"""Plain-text tables of figures."""

from collections.abc import Iterator, Sequence


def table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], total: Sequence[str], text_columns: int
) -> Iterator[str]:
    """Its lines. The first `text_columns` are aligned to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, total, strict=True)]
    rule = ["-" * width for width in widths]
    for row in (headings, rule, *rows, rule, total):
        yield "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()


def scaled(amount: int, step: int, units: Sequence[str]) -> str:
    power = sum(amount >= step**power for power in range(1, len(units)))
    return f"{amount / step**power:.{1 if power else 0}f} {units[power]}"
