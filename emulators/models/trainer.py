"""Running a Lightning module without touching the caller's terminal, folder or cluster job."""

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from emulators.errors import EmulatorError


def run_trainer(
    module: lightning.LightningModule,
    batches: Iterable[object],
    device: torch.device,
    log_dir: Path | None,
    precision: Literal["64-true", "32-true"] = "64-true",
) -> None:
    """Take one pass over `batches`. With `log_dir`, write `version_N/metrics.csv` there."""
    chatter = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in chatter]
    try:
        for logger in chatter:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            trainer = lightning.Trainer(
                accelerator=device.type,
                devices=[device.index or 0] if device.type == "cuda" else 1,
                # Without this, Lightning takes the tasks of a Slurm job for its own ranks.
                plugins=[LightningEnvironment()],
                precision=precision,
                max_epochs=1,
                logger=CSVLogger(log_dir, name="") if log_dir else False,
                log_every_n_steps=1,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            )
            trainer.fit(module, batches)
    except SystemExit:
        # Lightning would end a notebook on Ctrl-C, and report success when a batch queue stops the job.
        raise (SystemExit(143) if trainer.received_sigterm else KeyboardInterrupt()) from None
    except OSError as error:
        raise EmulatorError(f"Cannot write logs in {log_dir}: {error.strerror or error}.") from error
    finally:
        for logger, level in zip(chatter, levels, strict=True):
            logger.setLevel(level)
