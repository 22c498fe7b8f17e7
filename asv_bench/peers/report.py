"""Turn the times from `python -m peers` into tables and a chart: `python -m peers.report CSV PNG`."""

import sys

import matplotlib.pyplot as plt
import pandas as pd

cells = pd.read_csv(sys.argv[1])
cells["ratio"] = cells.peer / cells.fastglm
cells["text"] = cells.ratio.map(lambda ratio: f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.1f}")
cells.loc[cells["peer's name"].str.contains("unfinished"), "text"] += "+"

tables = cells.table.unique().tolist()
for some in tables[:9], tables[9:]:
    grid = cells.pivot(index="job", columns="table", values="text").loc[cells.job.unique(), some]
    print("| Job |", " | ".join(some), "|\n|", "--- |" + " ---: |" * len(some))
    for job, row in grid.dropna(how="all").fillna("").iterrows():
        print("|", job, "|", " | ".join(row), "|")
    print()
print(f"{len(cells)} cells: median {cells.ratio.median():.1f}, {(cells.ratio < 2).sum()} below 2. Below 1:")
print(cells[cells.ratio < 1].drop(columns="text").to_string(index=False))

medians = cells.groupby("job").ratio.median().sort_values()
figure, ax = plt.subplots(figsize=(7, 6), layout="constrained")
ax.scatter(
    cells.ratio, cells.job.map(medians.index.get_loc), s=12, alpha=0.45, linewidths=0, label="one table"
)
ax.scatter(medians, range(len(medians)), marker="|", s=130, color="black", label="median")
ax.axvline(1, color="grey", linewidth=1)
ax.set(xscale="log", xlabel="times as fast as the fastest peer")
ax.set_yticks(range(len(medians)), medians.index)
ax.xaxis.set_major_formatter("{x:g}")
ax.grid(axis="x", alpha=0.3)
ax.legend(loc="lower right")
figure.savefig(sys.argv[2], dpi=110)
