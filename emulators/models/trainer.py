"""Running a Lightning module without touching the caller's terminal, folder, current GPU or cluster job."""

import logging
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from emulators.core import distributed
from emulators.core.devices import strict_float32
from emulators.errors import EmulatorError
from emulators.models.logs import TENSORBOARD


class _Ranks(LightningEnvironment):
    """Each rank is a node of one device. Left to itself, Lightning would take any Slurm job's tasks for ranks."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return distributed.rank()

    def teardown(self) -> None:
        """Lightning's own would delete the launcher's WORLD_SIZE."""


def _loggers(log_dir: Path) -> list[Logger]:
    table = CSVLogger(log_dir, name="")
    if not TENSORBOARD.get():
        return [table]
    return [table, TensorBoardLogger(log_dir, name="", version=table.version, default_hp_metric=False)]


def run_trainer(
    module: lightning.LightningModule,
    batches: Iterable[object],
    device: torch.device,
    log_dir: Path | None,
    precision: Literal["64-true", "32-true"] = "64-true",
    shared: bool = False,
) -> None:
    """Take one pass over `batches`, under DDP if it is `shared` with other ranks. Logs go to `log_dir/version_N`."""
    chatter = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in chatter]
    current_gpu = torch.cuda.current_device() if device.type == "cuda" else None
    try:
        for logger in chatter:
            logger.setLevel(logging.ERROR)
        with (
            warnings.catch_warnings(),
            nullcontext() if shared else distributed.alone(),
            strict_float32(device),  # Lightning also asks for the precision, in a way that fails once TF32 is set.
        ):
            warnings.filterwarnings("ignore", module=r"lightning\.")
            trainer = lightning.Trainer(
                accelerator=device.type,
                devices=[device.index] if device.type == "cuda" else 1,
                num_nodes=distributed.size(),
                strategy=DDPStrategy(broadcast_buffers=False) if distributed.size() > 1 else "auto",
                plugins=[_Ranks()],
                precision=precision,
                max_epochs=1,
                logger=_loggers(log_dir) if log_dir else False,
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
        if current_gpu is not None:
            torch.cuda.set_device(current_gpu)
        for logger, level in zip(chatter, levels, strict=True):
            logger.setLevel(level)
