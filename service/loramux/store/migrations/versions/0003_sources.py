"""A blend records the versions that it was made of."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("versions", Column("sources", JSON))
