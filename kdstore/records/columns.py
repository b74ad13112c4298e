"""The kinds of column."""

from kdstore.records.column_kind import ColumnKind
from kdstore.records.fields import Fields
from kdstore.records.labels import Labels

KINDS: dict[str, ColumnKind] = {"labels": Labels(), "fields": Fields()}
