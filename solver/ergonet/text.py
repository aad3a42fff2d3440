"""Escaping of user-supplied text for display."""


def printable(text: str) -> str:
    """Escape control characters, which a terminal would execute and a page or plot would hide.

    Parameters
    ----------
    text
        Any string, such as a unit name from a file.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
