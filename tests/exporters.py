"""Writes the same small data as pandas, DuckDB and the csv module do by default. `tests/it/exported.rs` reads it.

usage: exporters.py FOLDER. Each file is FOLDER/KIND/PROGRAM-CASE, where KIND is gaid, cookie, triton, liveramp, pings or erase.
"""

import csv
import sys
from pathlib import Path
from typing import Any

import duckdb
import numpy
import pandas  # type: ignore[import-untyped]

Columns = dict[str, list[Any]]

UUIDS = ["90468516-427e-453b-b8f7-fee93c539f76", "46ab0a92-8497-46dd-b70a-d640a225ec24"]
COOKIES = [12345, 1234567890123456789]


def export(kind: str, case: str, columns: Columns, separator: str) -> None:
    folder = Path(sys.argv[1], kind)
    folder.mkdir(parents=True, exist_ok=True)
    frame = pandas.DataFrame(columns)
    frame.to_csv(folder / f"pandas-{case}", sep=separator, index=False)
    frame.to_csv(folder / f"pandas-indexed-{case}", sep=separator)
    frame.to_csv(folder / f"pandas-na-{case}", sep=separator, index=False, na_rep="NaN")
    table = duckdb.from_df(frame.map(lambda cell: list(cell) if isinstance(cell, set | tuple) else cell))
    table.write_csv(str(folder / f"duckdb-{case}"), sep=separator)
    table.write_csv(str(folder / f"duckdb-null-{case}"), sep=separator, na_rep="\\N")
    with open(folder / f"csv-{case}", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([list(columns), *zip(*columns.values(), strict=True)])


def listeners() -> None:
    """The first listener is in the segments 1 and 2, or in 1 alone if the case's name starts with "one". The second is in none."""
    cells: Columns = {
        "text": ["1,2", None],
        "list": [[1, 2], []],
        "texts": [["1", "2"], None],
        "floats": [[1.0, 2.0], None],
        "gaps": [[1, None, 2], [None]],
        "tuple": [(1, 2), ()],
        "set": [{1, 2}, set()],
        "array": [numpy.array([1, 2]), numpy.array([], dtype=int)],
        "scalars": [list(numpy.array([1, 2])), []],
        "one-number": [1, None],
        "one-nan": [1, float("nan")],
    }
    for case, segments in cells.items():
        export("gaid", case, {"device_id": UUIDS, "segments": segments}, "\t")
    export("gaid", "one-null-id", {"device_id": [UUIDS[0], None], "segments": [1, 2]}, "\t")
    export("cookie", "one-number", {"cookie": COOKIES, "segment": [1, 1]}, "\t")
    export("cookie", "one-null-id", {"cookie": [*COOKIES, None], "segment": [1, 1, 2]}, "\t")


def taxonomies() -> None:
    """The segment 1 is named "Age: 25, up" and costs $1.40."""
    for case, last in [("whole", 2), ("null-id", None)]:
        triton: Columns = {"Segment ID": [1, last], "Segment Name": ["Age: 25, up", "B"], "Price": [1.4, None]}
        export("triton", case, triton | {"Company": [None, "C"], "Status": ["Active", "Inactive"]}, "\t")
        labels: Columns = {"Field Label": ["Age", "B"], "Value Label": ["25, up", None]}
        export("liveramp", case, {"Segment ID": [1, last]} | labels, ",")


def pings() -> None:
    """Both listeners are at one place, and the second limits ad tracking or has not said."""
    flags: Columns = {"numbers": [0, 1], "gaps": [0, None], "truths": [False, True], "truth-gaps": [False, None]}
    for case, lmt in flags.items():
        fixed: dict[str, Any] = {"recordtype": 0, "uidtype": "IDFA", "lat": 37.79867, "lon": -122.41762, "ha": 10.0, "gdpr": lmt[0]}
        empty = dict.fromkeys(["speed", "gdpr_consent", "coppa"])
        columns: Columns = {name: [value] * 2 for name, value in (fixed | empty).items()}
        columns |= {"exptimestamp": [1798848060000, 1798848060000.0], "uid": UUIDS, "lmt": lmt}
        export("pings", case, columns | {"ua": ['A "5" screen,\nwrapped', None]}, ",")


listeners()
taxonomies()
pings()
export("erase", "ids", {"id": [f"gaid:{UUIDS[0]}", None]}, ",")
export("erase", "reasons", {"id": [f"gaid:{UUIDS[0]}"], "reason": ["asked"]}, ",")
