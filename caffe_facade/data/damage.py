"""What is said of a damaged database."""

from caffe_facade.errors import DataError


def require_whole(path: str, size: int, needed: int) -> None:
    if size < needed:
        raise DataError(f"The LMDB {path} is cut short: it has {size} of {needed} bytes.")


def near_record(key: bytes) -> str:
    """Says where reading a database went wrong, if it had got as far as a key."""
    return f" at or after record {key[:80].decode(errors='backslashreplace')!r}" if key else ""
