"""Numbers and names as people read them."""

from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """Spells out control characters, with which a name from a model could drive a terminal or break XML."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def scaled(amount: float, unit: str) -> str:
    """With a decimal prefix, as in 1.25 MB."""
    prefixes = ["", "k", "M", "G", "T", "P"]
    while abs(amount) >= 999.5 and len(prefixes) > 1:
        amount, prefixes = amount / 1000, prefixes[1:]
    return f"{amount:.3g} {prefixes[0]}{unit}"


def duration(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def columns(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """A table for the terminal. The columns numbered in `right` align to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(widths[k]) if k in right else cell.ljust(widths[k]) for k, cell in enumerate(row)
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
