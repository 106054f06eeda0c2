"""One transaction with the application's own database, on SQLAlchemy 2."""

from perdure.extending import Outbox
from perdure.integrations.sqlalchemy.database import Database, Refused

__all__ = ["Database", "Outbox", "Refused"]
