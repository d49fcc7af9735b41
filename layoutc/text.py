"""Text for people to read, in a terminal, a plot or a comment."""


def printable(text: object, *, keep: str = "") -> str:
    """Spells out every character that is not a glyph or a space, such as an escape, a newline or a bidi override."""
    return "".join(
        character if character.isprintable() or character in keep else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def readable_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    """Three digits, so that a tiny share does not read as none, nor a large one as all."""
    if 0.9995 <= share < 1:
        return ">99.9%"
    return f"{share * 100:.3g}%" if share >= 1e-6 or share == 0 else "<0.0001%"
