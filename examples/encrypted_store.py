"""A plugin that keeps a store in a file that SQLCipher encrypts whole, ids and names included.

    pip install sqlcipher3

    plugins = [EncryptedFiles(os.environ["STORE_PASSPHRASE"])]
    async with app.open("sqlcipher:///var/lib/shop.db", plugins=plugins) as rt:
        ...

It supplies only a `Database`. The rules, the tables and the migrations are perdure's. Unlike
the built-in store it takes no care over forks, so do not fork while a store is open.
"""

import threading
from contextlib import closing, contextmanager

import sqlcipher3

import perdure
from perdure.journal.errors import StoreError, WriteRejected
from perdure.plugins.sql.database import Database
from perdure.plugins.sql.store import SqlStore
from perdure.plugins.sqlite import files
from perdure.plugins.sqlite.session import SqliteSession

SCHEME = "sqlcipher://"
BAD_VALUES = (sqlcipher3.DataError, sqlcipher3.IntegrityError, OverflowError, UnicodeError)


class EncryptedFiles:
    def __init__(self, passphrase):
        if not passphrase:
            raise ValueError("SQLCipher encrypts nothing with an empty passphrase.")
        self._passphrase = passphrase

    @perdure.hookimpl
    def perdure_open_store(self, url, options):
        if not url.startswith(SCHEME):
            return None
        return SqlStore(SqlCipher(url.removeprefix(SCHEME), self._passphrase, options), options)


class SqlCipher(Database):
    def __init__(self, path, passphrase, options):
        super().__init__("SQLCipher", path)
        self._passphrase, self._options = passphrase, options
        self._writing = threading.Lock()
        self._idle_readers = []  # Kept, because deriving the key makes connecting slow.
        with self._explained():
            self._writer = self._connect()

    def _connect(self):
        if self._options.create and not self._options.read_only:
            files.create_private(self.location)
        connection = sqlcipher3.connect(
            files.uri(self.location, "ro" if self._options.read_only else "rw"),
            uri=True,
            timeout=30,
            isolation_level=None,
            check_same_thread=False,
        )
        connection.execute("PRAGMA key = '{}'".format(self._passphrase.replace("'", "''")))
        return SqliteSession(connection, self._options.clock)  # SQLCipher has SQLite's dialect.

    def write(self, action, durable=True):
        with self._writing, self._explained():
            connection = self._writer.connection
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("BEGIN IMMEDIATE")
            try:
                result = action(self._writer)
                with self._explained(uncertain=True):
                    connection.commit()
                return result
            finally:
                connection.rollback()

    @contextmanager
    def snapshot(self):
        with self._explained():
            try:
                db = self._idle_readers.pop()
            except IndexError:
                db = self._connect()
            db.connection.execute("BEGIN")
            try:
                yield db
            finally:
                db.connection.rollback()
                self._idle_readers.append(db)

    def stored_format(self):
        with self._explained():
            return files.stored_format(self._writer.connection, self.location)

    def upgrade(self, steps, format):
        files.upgrade(self._writer, steps, format)

    def close(self):
        with self._writing, closing(self._writer.connection):
            while self._idle_readers:
                self._idle_readers.pop().connection.close()

    @contextmanager
    def _explained(self, uncertain=False):
        try:
            yield
        except (sqlcipher3.Error, *BAD_VALUES) as error:
            kind = WriteRejected if isinstance(error, BAD_VALUES) and not uncertain else StoreError
            hint = " Is the passphrase right?" if "not a database" in str(error) else ""
            raise kind(f"{self}: {error}.{hint}", uncertain=uncertain) from error
