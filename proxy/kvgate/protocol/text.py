"""Names that others chose, made safe to show."""


def escaped(text: str) -> str:
    """Unchanged if it is printable. Otherwise in escapes, so that it cannot forge a line of a log."""
    return text if text.isprintable() else ascii(text)[1:-1]
