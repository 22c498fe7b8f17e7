"""Reading tables: strings, named and hashed, blanks, and single rows."""

import numpy as np
import pyarrow as pa

import fastglm as fg

N_ROWS = 100_000


def log():
    """Ten numbers with blanks, and twenty columns of strings, with from 3 to 30,000 levels."""
    rng = np.random.default_rng(0)
    columns = {f"n{j}": pa.array(rng.normal(size=N_ROWS), mask=rng.random(N_ROWS) < 0.1) for j in range(10)}
    for j, count in enumerate(np.geomspace(3, 30_000, 20).astype(int)):
        columns[f"c{j}"] = pa.array(np.char.add("id", rng.integers(count, size=N_ROWS).astype(str)))
    return pa.table(columns), rng.random(N_ROWS) < 0.3


class Strings:
    params = (["named", "hashed"],)
    param_names = ("levels",)

    def setup(self, levels):
        if "missing_numbers" not in fg.SGDClassifier().get_params():
            raise NotImplementedError  # which tells asv that an older commit has no such feature
        self.table, self.y = log()
        categories = fg.Categories(hash_bits=20 if levels == "hashed" else None)
        self.model = fg.SGDClassifier(categories=categories, missing_numbers="indicator")
        self.model.partial_fit(self.table, self.y, classes=[False, True])
        self.row = self.table.slice(7, 1)
        self.event = self.row.to_pylist()[0]

    def time_predict(self, levels):
        self.model.predict_proba(self.table)

    def time_predict_row(self, levels):
        self.model.predict_proba(self.row)

    def time_predict_dict(self, levels):
        self.model.predict_proba(self.event)
