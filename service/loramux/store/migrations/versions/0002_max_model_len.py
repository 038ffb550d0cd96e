"""A version records the longest text that it takes."""

from alembic import op
from sqlalchemy import BigInteger, Column

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("versions", Column("max_model_len", BigInteger))
