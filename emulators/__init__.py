"""Fast, checked emulators of land-surface and climate simulators.

Names load on first use, so that importing the package, and the command's help, cost nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emulators.calibration.emergent import emergent_constraint
    from emulators.calibration.mcmc import mcmc
    from emulators.calibration.optimisation import optimise
    from emulators.calibration.variational import calibrate
    from emulators.data.ampsit import read_ampsit
    from emulators.data.collecting import collect
    from emulators.data.ensemble import Ensemble
    from emulators.data.observations import Observations
    from emulators.data.periods import period_means
    from emulators.data.reading import read
    from emulators.data.space import Parameter, Space
    from emulators.data.stages import count_runs
    from emulators.derived import derive
    from emulators.design.designs import make_design
    from emulators.design.folders import write_runs
    from emulators.design.sampling import latin_hypercube
    from emulators.emulator import Emulator, Prediction, from_function
    from emulators.errors import CheckpointError, DataError, EmulatorError, EmulatorWarning
    from emulators.export.exporting import export_emulator
    from emulators.grids.reading import read_grid
    from emulators.grids.splitting import Split, split_cells
    from emulators.grids.streaming import stream
    from emulators.matching.conflicts import conflicts
    from emulators.matching.history import history_match, implausibility, within_limits
    from emulators.matching.learned import induced_constraints, rank_observations
    from emulators.matching.projections import projections
    from emulators.matching.waves import next_wave, sample_nroy
    from emulators.ranking.convergence import convergence
    from emulators.ranking.importance import importance
    from emulators.ranking.permutation import permutation_importance
    from emulators.ranking.screening import reduced_space, screen
    from emulators.ranks import together
    from emulators.report.page import write_report
    from emulators.running.program import Program
    from emulators.running.recording import record_runs
    from emulators.running.runs import Waiting
    from emulators.sensitivity.curves import one_at_a_time
    from emulators.sensitivity.explanation import to_explanation
    from emulators.sensitivity.fast import fast
    from emulators.sensitivity.filtering import monte_carlo_filter
    from emulators.sensitivity.morris import morris
    from emulators.sensitivity.ranks import rank_inputs
    from emulators.sensitivity.region import nroy_sensitivity
    from emulators.sensitivity.shapley import shapley
    from emulators.sensitivity.sobol import sobol
    from emulators.storage import load
    from emulators.training import fit
    from emulators.tuning import tune
    from emulators.validation.confusion import confusion
    from emulators.validation.failures import failure_analysis, failure_probability
    from emulators.validation.grids import grid_scores, predict_grid
    from emulators.validation.methods import holdout, k_fold, leave_one_out
    from emulators.waves.study import Study

__all__ = [
    "CheckpointError", "DataError", "Emulator", "EmulatorError", "EmulatorWarning", "Ensemble", "Observations",
    "Parameter", "Prediction", "Program", "Space", "Split", "Study", "Waiting", "calibrate", "collect", "conflicts",
    "confusion", "convergence", "count_runs", "derive", "emergent_constraint", "export_emulator", "failure_analysis",
    "failure_probability", "fast", "fit", "from_function", "grid_scores", "history_match", "holdout", "implausibility",
    "importance", "induced_constraints", "k_fold", "latin_hypercube", "leave_one_out", "load", "make_design", "mcmc",
    "monte_carlo_filter", "morris", "next_wave", "nroy_sensitivity", "one_at_a_time", "optimise", "period_means",
    "permutation_importance", "predict_grid", "projections", "rank_inputs", "rank_observations", "read", "read_ampsit",
    "read_grid", "record_runs", "reduced_space", "sample_nroy", "screen", "shapley", "sobol", "split_cells", "stream",
    "to_explanation", "together", "tune", "within_limits", "write_report", "write_runs",
]  # fmt: skip

_HOMES = {
    "calibration.emergent": ("emergent_constraint",),
    "calibration.mcmc": ("mcmc",),
    "calibration.optimisation": ("optimise",),
    "calibration.variational": ("calibrate",),
    "data.ampsit": ("read_ampsit",),
    "data.collecting": ("collect",),
    "data.ensemble": ("Ensemble",),
    "data.observations": ("Observations",),
    "data.periods": ("period_means",),
    "data.reading": ("read",),
    "data.space": ("Parameter", "Space"),
    "data.stages": ("count_runs",),
    "derived": ("derive",),
    "design.designs": ("make_design",),
    "design.folders": ("write_runs",),
    "design.sampling": ("latin_hypercube",),
    "emulator": ("Emulator", "Prediction", "from_function"),
    "errors": ("CheckpointError", "DataError", "EmulatorError", "EmulatorWarning"),
    "export.exporting": ("export_emulator",),
    "grids.reading": ("read_grid",),
    "grids.splitting": ("Split", "split_cells"),
    "grids.streaming": ("stream",),
    "matching.conflicts": ("conflicts",),
    "matching.history": ("history_match", "implausibility", "within_limits"),
    "matching.learned": ("induced_constraints", "rank_observations"),
    "matching.projections": ("projections",),
    "matching.waves": ("next_wave", "sample_nroy"),
    "ranking.convergence": ("convergence",),
    "ranking.importance": ("importance",),
    "ranking.permutation": ("permutation_importance",),
    "ranking.screening": ("screen", "reduced_space"),
    "ranks": ("together",),
    "report.page": ("write_report",),
    "running.program": ("Program",),
    "running.recording": ("record_runs",),
    "running.runs": ("Waiting",),
    "sensitivity.curves": ("one_at_a_time",),
    "sensitivity.explanation": ("to_explanation",),
    "sensitivity.fast": ("fast",),
    "sensitivity.filtering": ("monte_carlo_filter",),
    "sensitivity.morris": ("morris",),
    "sensitivity.ranks": ("rank_inputs",),
    "sensitivity.region": ("nroy_sensitivity",),
    "sensitivity.shapley": ("shapley",),
    "sensitivity.sobol": ("sobol",),
    "storage": ("load",),
    "training": ("fit",),
    "tuning": ("tune",),
    "validation.confusion": ("confusion",),
    "validation.failures": ("failure_analysis", "failure_probability"),
    "validation.grids": ("grid_scores", "predict_grid"),
    "validation.methods": ("holdout", "k_fold", "leave_one_out"),
    "waves.study": ("Study",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
