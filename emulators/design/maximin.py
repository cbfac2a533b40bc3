"""Choosing points that lie far from each other, and from those already run."""

import torch
from torch import Tensor

from emulators.devices import tile_size
from emulators.errors import check_count


def maximin_subset(points: Tensor, count: int, away_from: Tensor | None = None) -> Tensor:
    """The positions of `count` of the `points` (rows, inputs), each the farthest from all before it.

    The least distance is at least half of the best possible (Gonzalez 1985), and that also holds for
    the first few of them, so a design that is run only in part is still well spread.
    """
    count = check_count("count", count, 0, len(points))
    # Distances come from products, which lose digits far from the origin.
    centre = points.mean(dim=0)
    points = points - centre
    squares = points.square().sum(dim=1)
    gaps = torch.full_like(squares, torch.inf)
    preference = squares  # With nothing to keep away from, the first point is the farthest from the centre.
    if away_from is not None and len(away_from):
        for others in (away_from.to(points) - centre).split(tile_size(points.device, 8 * len(points) + 8)):
            gaps = torch.minimum(gaps, torch.cdist(points, others).amin(dim=1).square())
        preference = gaps
    chosen = torch.empty(count, dtype=torch.int64, device=points.device)
    for i in range(count):
        best = (gaps if i else preference).argmax(dim=0, keepdim=True)
        chosen[i : i + 1] = best
        to_best = torch.addmv(squares + squares[best], points, points[best][0], alpha=-2)
        gaps = torch.minimum(gaps, to_best).index_fill_(0, best, -torch.inf)
    return chosen
