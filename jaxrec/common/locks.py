"""Locks that keep two processes from writing one directory: `flock`, or a lease in object storage."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import psutil
from filelock import FileLock, Timeout

from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import write_json
from jaxrec.common.logs import get_logger
from jaxrec.common.paths import is_bucket_path, is_object_storage, list_directory

if TYPE_CHECKING:
    from jaxrec.common.buckets import BucketPath

logger = get_logger(__name__)

LEASE_DURATION_S = 120.0  # exceeds the renewal interval plus the 60 s for which gcsfuse may serve an old version
RENEWAL_INTERVAL_S = 15.0
POLL_INTERVAL_S = 1.0


class LockHeldError(JaxrecError):
    """Another process holds the lock."""


@contextmanager
def hold_lock(path: Path, is_blocking: bool) -> Iterator[None]:
    """Creates the directory of `path`, and holds the lock of that name. The lock of a killed process is recovered.

    Args:
        path: The lock file. In object storage, the prefix of the lease files.
        is_blocking: Whether to wait for another holder to finish.

    Raises:
        LockHeldError: If a running process holds the lock, and `is_blocking` is false.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_object_storage(path):
        with _hold_lease(path, is_blocking):
            yield
        return
    try:
        acquired_lock = FileLock(path).acquire(blocking=is_blocking)
    except Timeout:
        raise LockHeldError(f"Another process holds {path}.") from None
    with acquired_lock:
        yield


@dataclass(frozen=True)
class _Lease:
    """The content of a file `LOCK-lease-N`. The file with the highest N names the holder.

    An expired lease is superseded by creating file N + 1, which only one contender can do.
    """

    token: str
    host: str
    process_id: int
    expiry_time_s: float
    process_start_time_s: float = 0.0  # a restarted container reuses process ids

    @classmethod
    def create(cls) -> Self:
        expiry_time_s = time.time() + LEASE_DURATION_S
        return cls(uuid.uuid4().hex, _get_host_id(), os.getpid(), expiry_time_s, psutil.Process().create_time())

    @property
    def is_expired(self) -> bool:
        has_exited = self.host == _get_host_id() and not self._is_process_running()
        return has_exited or time.time() > self.expiry_time_s

    def _is_process_running(self) -> bool:
        try:  # the start time is derived from the boot time, which moves with small adjustments of the clock
            return abs(psutil.Process(self.process_id).create_time() - self.process_start_time_s) < 2
        except psutil.NoSuchProcess:
            return False


def _get_host_id() -> str:
    """Identifies the processes that share process ids. Containers can have one hostname and separate ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}".strip()


@contextmanager
def _hold_lease(path: Path, is_blocking: bool) -> Iterator[None]:
    lease_path, lease = _acquire_lease(path, is_blocking)
    stop_event, lost_event = threading.Event(), threading.Event()

    def renew_lease() -> None:
        while not stop_event.wait(RENEWAL_INTERVAL_S):
            try:
                if not _is_holder(path, lease_path, lease):
                    logger.warning(f"The lease {lease_path} expired, and another process took the lock.")
                    lost_event.set()
                    return
                write_json(lease_path, asdict(replace(lease, expiry_time_s=time.time() + LEASE_DURATION_S)))
            except Exception as error:  # gcsfs raises many types for a network failure; the next attempt may succeed
                logger.warning(f"Could not renew the lease {lease_path}: {error}")

    renewal_thread = threading.Thread(target=renew_lease, name="jaxrec-lease", daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        renewal_thread.join()
        is_holder = not lost_event.is_set() and _is_holder(path, lease_path, lease)
        if is_holder:
            for file in _list_lease_files(path):
                file.unlink(missing_ok=True)
    if not is_holder:
        raise JaxrecError(
            f"This process did not renew {lease_path} for {LEASE_DURATION_S:.0f} s, and another took the lock. Both "
            f"have written to {path.parent}, so its files may be inconsistent."
        )


def _acquire_lease(path: Path, is_blocking: bool) -> tuple[Path, _Lease]:
    """Waits until the current lease is released or expires. Only a renewal shows that its holder is running."""
    first_lease, has_logged = None, False
    # A file that is unreadable is being written, or its writer was killed.
    unreadable_lease = _Lease("", "an unknown host", 0, time.time() + LEASE_DURATION_S)
    while True:
        files = _list_lease_files(path)
        current_lease = (_read_lease(files[-1]) or unreadable_lease) if files else None
        if current_lease is None or current_lease.is_expired:
            lease = _Lease.create()
            lease_path = path.with_name(f"{path.name}-lease-{_get_lease_number(files[-1]) + 1 if files else 0}")
            with suppress(FileExistsError):
                _create_exclusively(lease_path, json.dumps(asdict(lease)).encode())
            if _is_holder(path, lease_path, lease):
                return lease_path, lease
        else:
            first_lease = first_lease or current_lease
            is_running = current_lease != first_lease or current_lease.host == _get_host_id()
            if is_running and not is_blocking:
                raise LockHeldError(f"Process {current_lease.process_id} holds {files[-1]}.")
            if not has_logged:
                remaining_s = current_lease.expiry_time_s - time.time()
                logger.info(f"Waiting for {files[-1]}, which expires in {remaining_s:.0f} s unless it is renewed.")
                has_logged = True
        time.sleep(POLL_INTERVAL_S)


def _is_holder(path: Path, lease_path: Path, lease: _Lease) -> bool:
    stored_lease = _read_lease(lease_path) if _list_lease_files(path)[-1:] == [lease_path] else None
    return stored_lease is not None and stored_lease.token == lease.token


def _list_lease_files(path: Path) -> list[Path]:
    files = (entry for entry in list_directory(path.parent) if entry.name.startswith(f"{path.name}-lease-"))
    return sorted(files, key=_get_lease_number)


def _get_lease_number(lease_path: Path) -> int:
    return int(lease_path.name.rpartition("-")[2])


def _read_lease(lease_path: Path) -> _Lease | None:
    try:
        return _Lease(**json.loads(lease_path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _create_exclusively(path: Path, content: bytes) -> None:
    if is_bucket_path(path):
        cast("BucketPath", path).create_exclusively(content)
    else:
        with path.open("xb") as file:  # gcsfuse uploads it on close, with the same precondition
            file.write(content)
