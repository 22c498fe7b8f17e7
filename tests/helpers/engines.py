"""Exported models, run by SQLite, DuckDB and ONNX Runtime."""

import sqlite3
from contextlib import closing
from functools import cache

import duckdb
import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from sklearn.base import is_classifier


def by_sqlite(model, frame):
    quoted = ", ".join('"{}"'.format(name.replace('"', '""')) for name in frame)
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE t ({quoted})")
        database.executemany(f"INSERT INTO t VALUES ({','.join('?' * frame.shape[1])})", rows)
        return np.array(database.execute(f"SELECT {model.to_sql('sqlite')} FROM t").fetchall(), float)[:, 0]


@cache
def _duckdb():
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


def by_duckdb(model, frame):
    _duckdb().register("t", frame)
    return np.array(_duckdb().execute(f"SELECT {model.to_sql()} FROM t").fetchall(), float)[:, 0]


def run_onnx(model, table):
    onnx.checker.check_model(graph := model.to_onnx(), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    if isinstance(table, np.ndarray):
        return session.run(None, {"X": table})[0]
    kinds = {
        entry.name: float if entry.type == "tensor(double)" else object for entry in session.get_inputs()
    }
    return session.run(None, {name: table[name].to_numpy(kind) for name, kind in kinds.items()})[0]


def by_onnx(model, frame):
    found = run_onnx(model, frame if hasattr(model, "feature_names_in_") else frame.to_numpy(float))
    return found[:, 1] if is_classifier(model) else found


ENGINES = [by_sqlite, by_duckdb, by_onnx]


def expected(model, frame):
    """NaN for each row that the model refuses."""
    try:
        return model.predict_proba(frame)[:, 1] if is_classifier(model) else model.predict(frame)
    except ValueError:
        if len(frame) == 1:
            return np.array([np.nan])
        return np.concatenate([expected(model, frame[k : k + 1]) for k in range(len(frame))])


def check(model, frame):
    """The model's predictions, which every engine must give too."""
    wanted = expected(model, frame)
    for run in ENGINES:
        assert_allclose(run(model, frame), wanted, rtol=1e-10, atol=1e-13, err_msg=run.__name__)
    return wanted
