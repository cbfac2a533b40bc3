"""AutoEmulate's GP, fitted and asked for its mean and sd at some rows. It runs in the peers' environment.

python peer_moments.py JOB.npz RESULT.npz
"""

import sys
import warnings

import numpy as np
import torch
from peers import fit_autoemulate

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    x, y, rows = (np.load(sys.argv[1])[name] for name in ("x", "y", "rows"))
    low, span, centre, scale = x.min(axis=0), np.ptp(x, axis=0), y.mean(axis=0), y.std(axis=0)
    x, y, rows = (torch.tensor(one).float() for one in ((x - low) / span, (y - centre) / scale, (rows - low) / span))
    model = fit_autoemulate(x, y)
    with torch.no_grad():
        mean, variance = map(torch.cat, zip(*map(model.predict_mean_and_variance, rows.split(64)), strict=True))
    np.savez(sys.argv[2], mean=centre + scale * mean.numpy(), sd=scale * variance.sqrt().numpy())
