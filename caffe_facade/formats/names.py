"""Shows a name from a user's file as text, whatever characters it has."""


def printable(name: str) -> str:
    """With Python's escapes for the characters that would act, such as a newline or an ESC."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
