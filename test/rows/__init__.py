"""The table of all losses. Each module here lists, as ``ROWS``, those of a family with batches of its own."""

import importlib
import pkgutil

import pytest
from cases import CASES

_FAMILIES = [importlib.import_module(f"rows.{found.name}") for found in pkgutil.iter_modules(__path__)]
ROWS = [row for family in _FAMILIES for row in getattr(family, "ROWS", ())]
EVERY_ROW = [*CASES, *ROWS]


def each_row(rule=None, rows=EVERY_ROW):
    """Return the mark that runs a test on each row to which the rule applies."""
    return pytest.mark.parametrize("row", [row for row in rows if rule not in row.apart], ids=repr)
