"""The server's SQLite database: settings, signed records, enrolment tokens and round reports."""

import hashlib
import secrets
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from mec_core.errors import MecflError
from mec_core.pki.identity import Role
from mec_core.system.state_files import check_format_version
from mec_server.storage.events import SignedRecord
from mec_server.storage.migrations import FORMAT_VERSION, migrate_database, read_format_version

SECRET_SEED_KEY = "secret"


@dataclass(frozen=True)
class TokenGrant:
    """The enrolments that a token authorises."""

    role: Role
    cluster: str
    remaining_uses: int
    expires_at: float  # Unix time


class Database:
    """One connection, which threads share under a lock.

    Opening creates or migrates the file at `path`. Pass `migrate=False` to read the database of a
    server that may still be running an earlier release.
    """

    def __init__(self, path: Path, *, migrate: bool = True) -> None:
        self._path, self._lock = path, threading.RLock()
        self._has_snapshot = False
        if not path.exists():
            path.touch(0o600)
        self._connection = sqlite3.connect(path, check_same_thread=False)
        try:
            self._initialise(migrate)
        except BaseException:
            self.close()
            raise

    def _initialise(self, migrate: bool) -> None:
        with self.transaction() as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            version = read_format_version(connection)
            check_format_version(self._path, version, FORMAT_VERSION)
            if migrate and version < FORMAT_VERSION:
                migrate_database(connection)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Hold the lock, and commit on success or roll back on an exception.

        A transient failure, such as a full disk, raises `OSError`. Corruption raises `MecflError`.
        """
        try:
            with self._lock, nullcontext() if self._has_snapshot else self._connection:
                yield self._connection
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot use {self._path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise MecflError(f"{self._path} is damaged ({error}); restore a backup") from None

    @contextmanager
    def open_snapshot(self) -> Iterator[None]:
        """Merge the enclosed transactions into one, which sees no later commit of a writer."""
        with self.transaction() as connection:
            connection.execute("BEGIN")
            self._has_snapshot = True
            try:
                yield
            finally:
                self._has_snapshot = False

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def copy_to(self, destination: "Database") -> None:
        """Overwrite `destination` with a consistent snapshot, even while another process writes."""
        with self.transaction() as connection:
            connection.backup(destination._connection)

    def get_setting(self, key: str, default: str = "") -> str:
        with self.transaction() as connection:
            row = connection.execute("SELECT value FROM settings WHERE key = ?", [key]).fetchone()
        return str(row[0]) if row else default

    def set_setting(self, key: str, value: str) -> None:
        with self.transaction() as connection:
            connection.execute("REPLACE INTO settings VALUES (?, ?)", [key, value])

    def get_secret_seed(self) -> int:
        """Return the defence's random seed, creating it if needed. No device receives it."""
        with self._lock:
            if not self.get_setting(SECRET_SEED_KEY):
                self.set_setting(SECRET_SEED_KEY, str(secrets.randbits(63)))
            return int(self.get_setting(SECRET_SEED_KEY))

    def list_records(self) -> list[SignedRecord]:
        """Return all records in their total order, which is the same on every server."""
        query = "SELECT body, chain, signature FROM records ORDER BY clock, id"
        with self.transaction() as connection:
            return [SignedRecord(*row) for row in connection.execute(query)]

    def add_records(self, records: Iterable[SignedRecord]) -> None:
        """Insert `records`, skipping those that are already stored."""
        rows = [
            (record.id, record.parse_record().clock, record.body, record.chain, record.signature)
            for record in records
        ]
        with self.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?, ?)", rows)

    def add_token(self, secret: bytes, grant: TokenGrant) -> None:
        """Store `grant` under the hash of `secret`, so the database never holds a usable token."""
        row = _hash_token(secret), grant.role, grant.cluster, grant.remaining_uses, grant.expires_at
        with self.transaction() as connection:
            connection.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", row)

    def get_token_grant(self, secret: bytes) -> TokenGrant | None:
        query = "SELECT role, cluster, uses, expires FROM tokens WHERE hash = ?"
        with self.transaction() as connection:
            row = connection.execute(query, [_hash_token(secret)]).fetchone()
        return TokenGrant(*row) if row else None

    def list_token_grants(self) -> dict[bytes, TokenGrant]:
        """Return every grant, by the SHA-256 of its token's secret."""
        query = "SELECT hash, role, cluster, uses, expires FROM tokens"
        with self.transaction() as connection:
            return {token_hash: TokenGrant(*row) for token_hash, *row in connection.execute(query)}

    def redeem_token(self, secret: bytes) -> None:
        """Decrement the token's remaining uses."""
        statement = "UPDATE tokens SET uses = uses - 1 WHERE hash = ?"
        with self.transaction() as connection:
            connection.execute(statement, [_hash_token(secret)])

    def delete_all_tokens(self) -> None:
        with self.transaction() as connection:
            connection.execute("DELETE FROM tokens")


def _hash_token(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()
