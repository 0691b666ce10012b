"""Writes the same audience as pyarrow, pandas and DuckDB do. `tests/it/own/formats.rs` reads it.

usage: warehouses.py FOLDER. Each export is a folder under FOLDER/same, and each file to be refused is in FOLDER/refused.
Listener N is in the segments from 100 + N % 7 up to but not including 100 + N % 7 + N % 4.
"""

import hashlib
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import pandas  # type: ignore[import-untyped]
import pyarrow  # type: ignore[import-untyped]
import pyarrow.csv  # type: ignore[import-untyped]
import pyarrow.parquet  # type: ignore[import-untyped]

Columns = dict[str, list[Any]]

LISTENERS = range(3000)
IDS = [f"{n:08x}-0000-4000-8000-00000000cafe" for n in LISTENERS]
ADDRESSES = [f"listener{n}@example.com" for n in LISTENERS]
SEGMENTS = [[100 + n % 7 + nth for nth in range(n % 4)] for n in LISTENERS]


def place(*names: str) -> str:
    path = Path(sys.argv[1], *names)
    path.parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def lists(value: Callable[[int], Any]) -> Columns:
    cells = [[value(segment) for segment in segments] or (None if n % 8 else []) for n, segments in enumerate(SEGMENTS)]
    return {"note": ['a "5", and\nmore'] * len(IDS), "GAID": IDS, "segments": cells}


def rows(value: Callable[[int], Any]) -> Columns:
    """A row for each segment, in the order of the segments, and two with a null."""
    pairs = sorted((segment, n) for n in LISTENERS for segment in SEGMENTS[n])
    return {"gaid": [IDS[n] for _, n in pairs] + [IDS[0], None], "segment": [value(s) for s, _ in pairs] + [None, value(100)]}


def by_default(case: str, columns: Columns) -> None:
    table, frame = pyarrow.table(columns), pandas.DataFrame(columns)
    pyarrow.parquet.write_table(table, place("same", f"pyarrow-{case}", "a.parquet"))
    frame.to_parquet(place("same", f"pandas-{case}", "a.parquet"))
    frame.to_csv(place("same", f"pandas-csv-{case}", "a.csv.gz"))
    table.to_pandas().to_csv(place("same", f"numpy-csv-{case}", "a.tsv"), sep="\t", index=False)
    frame.to_json(place("same", f"pandas-json-{case}", "a.jsonl"), orient="records", lines=True)
    for ending in ["parquet", "csv", "csv.zst", "jsonl.gz"]:
        duckdb.from_arrow(table).query("t", f"COPY t TO '{place('same', f'duckdb-{ending}-{case}', f'a.{ending}')}'")


def parquet_options() -> None:
    texts, numbers = pyarrow.table(lists(str)), pyarrow.table(rows(int))
    plain = {"use_dictionary": False}
    options: dict[str, dict[str, Any]] = {
        "gzip": {"compression": "gzip", "row_group_size": 7},
        "zstd": {"compression": "zstd", "data_page_version": "2.0", "write_page_checksum": True},
        "small-pages": {"compression": "none", "data_page_size": 1, "write_batch_size": 5, "dictionary_pagesize_limit": 20},
        "plain": plain,
        "deltas": plain | {"column_encoding": {"GAID": "DELTA_BYTE_ARRAY", "segment": "DELTA_BINARY_PACKED"}},
        "lengths": plain | {"column_encoding": {"gaid": "DELTA_LENGTH_BYTE_ARRAY"}},
    }
    for case, given in options.items():
        for shape, table in [("lists", texts), ("rows", numbers)]:
            pyarrow.parquet.write_table(table, place("same", f"{case}-{shape}", "a.parquet"), **given)
    pyarrow.parquet.write_table(pyarrow.table(rows(Decimal)), place("same", "decimals", "a.parquet"))
    pyarrow.csv.write_csv(numbers, place("same", "pyarrow-csv", "a.csv"))
    pandas.DataFrame(rows(str)).astype("category").to_parquet(place("same", "categories", "a.parquet"))
    pyarrow.parquet.write_to_dataset(numbers, place("same", "pyarrow-partitions"), partition_cols=["segment"])
    typed = "COPY (SELECT gaid::UUID AS gaid, segment::UINTEGER AS segment FROM t) TO"
    duckdb.from_arrow(numbers).query("t", f"{typed} '{place('same', 'uuids', 'a.parquet')}' (PARQUET_VERSION V2)")
    duckdb.from_arrow(numbers).query("t", f"{typed} '{place('same', 'duckdb-partitions')}' (FORMAT parquet, PARTITION_BY segment)")
    digests = [hashlib.sha256(address.encode()).digest() for address in ADDRESSES]
    hashed = pyarrow.table({"email_sha256": digests, "segments": SEGMENTS})
    pyarrow.parquet.write_table(hashed, place("same", "email-bytes", "a.parquet"))


def refused() -> None:
    write = pyarrow.parquet.write_table
    write(pyarrow.table({"gaid": IDS}), place("refused", "brotli.parquet"), compression="brotli")
    write(pyarrow.table({"gaid": IDS, "segment": [True] * len(IDS)}), place("refused", "flags.parquet"))
    write(pyarrow.table({"gaid": [{"a": 1, "b": 2}]}), place("refused", "struct.parquet"))
    with pyarrow.parquet.ParquetWriter(place("refused", "rows.parquet"), pyarrow.schema({"cookie": pyarrow.int8()})) as file:
        for _ in range(140):
            file.write_table(pyarrow.table({"cookie": pyarrow.repeat(pyarrow.scalar(7, pyarrow.int8()), 1 << 20)}))
    long = pyarrow.DictionaryArray.from_arrays([0] * 100_000, ["a" * 100_000])
    write(pyarrow.table({"cookie": long}), place("refused", "text.parquet"))


for case, columns in {"numbers": lists(int), "texts": lists(str), "number-rows": rows(int), "text-rows": rows(str)}.items():
    by_default(case, columns)
parquet_options()
refused()
