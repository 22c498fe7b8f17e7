"""The ways in which users hold a table, each made from a dict of lists."""

import pandas as pd
import polars as pl
import pyarrow as pa


def rows_of(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _with_text_as(columns, convert):
    table = pa.table(columns)
    return pa.table(
        {
            name: convert(c) if c.type == pa.string() else c
            for name, c in zip(columns, table.columns, strict=True)
        }
    )


def _in_pieces(columns):
    """Chunks that start at odd places in their buffers, and an empty one."""
    table = pa.table({name: values[:3] + values for name, values in columns.items()})
    table = table.slice(len(table) - len(next(iter(columns.values()))))
    return pa.concat_tables([table.slice(0, 1), table.slice(1, 0), table.slice(1)])


def _pandas_categories(columns):
    frame = pd.DataFrame(columns)
    return frame.astype(
        {name: "category" for name in frame if any(isinstance(x, str) for x in columns[name])}
    )


TABLES = {
    "pandas": pd.DataFrame,
    "pandas objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categorical": _pandas_categories,
    "polars": pl.DataFrame,
    "polars categorical": lambda columns: pl.DataFrame(columns).cast({pl.String: pl.Categorical}),
    "polars in pieces": lambda columns: pl.from_arrow(_in_pieces(columns), rechunk=False),
    "arrow": pa.table,
    "arrow in pieces": _in_pieces,
    "arrow views": lambda columns: _with_text_as(columns, lambda c: c.cast(pa.string_view())),
    "arrow dictionary": lambda columns: _with_text_as(columns, lambda c: c.dictionary_encode()),
    "dicts": rows_of,
}
