"""Hidden files and folders that hold unfinished work, until it is given its real name.

A writer keeps its partial locked, and the system unlocks it however the process ends. So the next
writer in that folder can tell what a killed run has left, and removes it.
"""

import errno
import functools
import os
import platform
import re
import secrets
import shutil
import signal
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NAME = re.compile(r"\..*\.(?P<machine>[0-9a-f]{8})-[0-9a-f]{8}\.partial", re.DOTALL)
_NAME_CHARACTERS = 50  # Of the target's. At four bytes each, the whole still fits a name's 255.
_FOREIGN_SECONDS = 24 * 3600

_unfinished: dict[Path, int] = {}  # Each partial, and the process that made it.


@contextmanager
def partial_file(target: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file beside `target`, open for writing. It is removed unless it has been renamed."""
    _sweep(target.parent)
    with ExitStack() as stack:
        while True:
            path = _new_name(target, stack)
            stream = stack.enter_context(path.open("x+b"))
            if _hold(path, stack, stream):
                break
        yield path, stream


@contextmanager
def partial_folder(target: Path, mode: int = 0o777) -> Iterator[Path]:
    """A new folder beside `target`. It is removed unless it has been renamed."""
    _sweep(target.parent)
    with ExitStack() as stack:
        while True:
            path = _new_name(target, stack)
            path.mkdir(mode)
            if _hold(path, stack):
                break
        yield path


@contextmanager
def partials_removed_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP, where they would end the process, first remove its partials."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in "SIGTERM", "SIGHUP":
                number = getattr(signal, name, None)  # Windows has no SIGHUP.
                if number and signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, _terminate))
        yield


def publish(partial: Path, target: Path) -> None:
    """Give a finished file or folder its name, in such a way that a power cut tears neither."""
    sync_whole(partial)
    partial.replace(target)
    sync(target.parent)


def copy_permissions(earlier: Path, successor: Path) -> None:
    """As far as there is an earlier file, and as this user and this disk allow."""
    if sys.platform == "win32":  # It has only a read-only flag, and that forbids a rename.
        return
    with suppress(OSError):
        status = earlier.stat()
        for owners in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):
                os.chown(successor, *owners)
        successor.chmod(status.st_mode & 0o777)


def sync_whole(path: Path) -> None:
    """Wait until a file, or a folder with its files, is on the disk."""
    for part in (*path.glob("*"), path):
        sync(part)


def sync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    except PermissionError:  # What may be written need not be readable.
        return
    try:
        _fsync(descriptor)
    except OSError:
        if not is_folder:
            raise
    finally:
        os.close(descriptor)


def settle(stream: BinaryIO) -> None:
    """Bring out now any failure to store what has been written."""
    stream.flush()
    _fsync(stream.fileno())


def _fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def _new_name(target: Path, stack: ExitStack) -> Path:
    """Whatever has this name is removed when the stack unwinds."""
    label = f"{_machine()}-{secrets.token_hex(4)}"
    path = target.parent / f".{target.name[:_NAME_CHARACTERS]}.{label}.partial"
    _unfinished[absolute := path.absolute()] = os.getpid()
    stack.callback(_unfinished.pop, absolute)
    stack.callback(_remove, absolute, os.getpid())
    return path


def _terminate(number: int, _: object) -> None:
    """An exception would unwind to the same end, but finalizers and callbacks swallow those."""
    for path, process in list(_unfinished.items()):
        for _attempt in range(3):  # LevelDB's thread may add a table meanwhile.
            _remove(path, process)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process is immune to that.


@functools.cache
def _machine() -> str:
    """Stands for the processes that are sure to see each other's locks, as containers do."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        identity = os.fsencode(platform.node())
    return f"{zlib.crc32(identity):08x}"


def _hold(path: Path, stack: ExitStack, stream: BinaryIO | None = None) -> bool:
    """Lock a new partial until the stack unwinds. False if a sweep has got to it first."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # Where there are no locks, a sweep gets none either.
            # Under SMB's locks, only the same open file could write.
            descriptor = os.dup(stream.fileno()) if stream else os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    return path.exists()


def _sweep(folder: Path) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".partial") and (parts := _NAME.fullmatch(name)):
                with suppress(OSError):
                    _remove_if_abandoned(folder / name, parts["machine"] == _machine())


def _remove_if_abandoned(path: Path, is_local: bool) -> None:
    if sys.platform == "win32":
        if _is_old(path):
            _remove(path, os.getpid())
        return
    import fcntl

    # A shared disk may keep each machine's locks from the others.
    if path.lstat().st_uid != os.geteuid() or not (is_local or _is_old(path)):
        return
    access = os.O_RDONLY if path.is_dir() else os.O_RDWR  # NFS locks a file only for a writer.
    descriptor = os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _remove(path, os.getpid())
    finally:
        os.close(descriptor)


def _is_old(path: Path) -> bool:
    latest = max(part.lstat().st_mtime for part in (path, *path.glob("*")))
    return time.time() - latest > _FOREIGN_SECONDS


def _remove(path: Path, process: int) -> None:
    if process != os.getpid():  # A forked child leaves its parent's work alone.
        return
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
