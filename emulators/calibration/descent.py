"""Many runs of bounded L-BFGS-B in step, so that one batched call of the model serves them all."""

from collections.abc import Callable, Generator
from queue import SimpleQueue
from threading import Thread

import numpy as np
from scipy.optimize import Bounds, minimize

from emulators.data.table import Floats
from emulators.progress import progress

MOST_EVALUATIONS = 400
TOLERANCE = 1e-8
"""On the relative fall of the cost in one iteration. Newton steps take it from there."""

Evaluate = Callable[[Floats], tuple[Floats, Floats]]
"""From points (starts, fits, inputs) of the unit cube to each one's cost and gradient."""


def descend(evaluate: Evaluate, starts: Floats) -> tuple[Floats, Floats]:
    """The best point found from each start, and its cost, which is infinite if it never had a value."""
    points, best = starts.copy(), starts.copy()
    least = np.full(starts.shape[:2], np.inf)
    searches = {at: _search(starts[at].copy()) for at in np.ndindex(least.shape)}
    try:
        for at, search in searches.items():
            points[at] = next(search)
        with progress("Calibrating", MOST_EVALUATIONS) as update:
            for step in range(MOST_EVALUATIONS):
                update(step)
                if not (active := sorted({start for start, _ in searches})):
                    break
                costs, gradients = np.full_like(least, np.nan), np.zeros_like(points)
                costs[active], gradients[active] = evaluate(points[active])
                sound = np.isfinite(costs) & np.isfinite(gradients).all(axis=-1)
                better = sound & (costs < least)
                best[better], least[better] = points[better], costs[better]
                # Where the model fails, a flat and higher cost makes the line search step back.
                costs = np.where(sound, costs, np.nan_to_num(least + abs(least) + 1))
                gradients[~sound] = 0
                for at, search in list(searches.items()):
                    try:
                        points[at] = search.send((float(costs[at]), gradients[at]))
                    except StopIteration:
                        del searches[at]
    finally:
        for search in searches.values():
            search.close()
    return best, least


def _search(start: Floats) -> Generator[Floats, tuple[float, Floats], None]:
    """SciPy's optimiser turned inside out: it yields points, and is sent their cost and gradient.

    SciPy only calls back, so it waits in a thread. No two threads ever run at once.
    """
    asked: SimpleQueue[Floats | Exception] = SimpleQueue()
    told: SimpleQueue[tuple[float, Floats] | None] = SimpleQueue()

    def objective(point: Floats) -> tuple[float, Floats]:
        asked.put(point)
        if (answer := told.get()) is None:
            raise _Finished
        return answer

    def work() -> None:
        try:
            options = {"ftol": TOLERANCE, "maxcor": 20}
            minimize(objective, start, jac=True, method="L-BFGS-B", bounds=Bounds(0, 1), options=options)
            asked.put(_Finished())
        except Exception as error:
            asked.put(error)

    thread = Thread(target=work, daemon=True)
    thread.start()
    try:
        while not isinstance(point := asked.get(), Exception):
            told.put((yield point))
    finally:
        told.put(None)
        thread.join()
    if not isinstance(point, _Finished):
        raise point


class _Finished(Exception):
    pass
