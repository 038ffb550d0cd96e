"""The one reader of users' data files, for training, evaluating and labelling. Imports no torch."""

from loramux.datafiles.rows import BadRow, Format, ReadOptions, Row, Table
from loramux.datafiles.tables import open_table

__all__ = ["BadRow", "Format", "ReadOptions", "Row", "Table", "open_table"]
