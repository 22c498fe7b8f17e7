"""The bars that `verbose=True` shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from fastglm.design.batches import Source
from fastglm.solvers.result import Settings


@contextmanager
def progress(name: str, settings: Settings) -> Iterator[None]:
    """Show a bar with the objective while a solver runs with these settings."""
    with tqdm(desc=name, unit="step") as bar:

        def show(objective: float) -> None:
            bar.set_postfix(objective=f"{objective:.9g}", refresh=False)
            bar.update()

        settings.on_step = show
        yield


@contextmanager
def counting_rows(name: str, source: Source) -> Iterator[None]:
    """Show a bar with the pass over a source, and the rows that it has reached."""
    with tqdm(desc=name, unit=" rows", unit_scale=True) as bar:
        shown = 0

        def show(n_rows: int) -> None:
            nonlocal shown
            if shown != source.n_passes:
                shown = source.n_passes
                bar.set_description_str(f"{name}, pass {shown}", refresh=False)
                bar.reset(source.first.n_rows or None)
            bar.update(n_rows)

        source.on_rows = show
        yield


@contextmanager
def showing_loss(verbose: bool, **options: Any) -> Iterator[Callable[[int, float], None]]:
    """A function that advances a bar, if `verbose` asks for one, and shows the progressive loss."""

    def show(count: int, loss: float) -> None:
        bar.set_postfix(loss=f"{loss:.5g}", refresh=False)
        bar.update(count)

    if not verbose:
        yield lambda count, loss: None
        return
    with tqdm(**options) as bar:
        yield show
