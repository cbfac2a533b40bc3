# The public names. `__init__.py` reads this list, and imports each name on first use.

from .calibration.calibrate import calibrate as calibrate, mcmc as mcmc
from .calibration.emergent_constraints import emergent_constraint as emergent_constraint
from .calibration.parameter_sets import parameter_sets as parameter_sets
from .calibration.projection import project as project
from .checkpoint.storage import load as load
from .core.distributed import together as together
from .data.collect.collecting import collect as collect
from .data.ensemble import Ensemble as Ensemble
from .data.grids.reading import read_grid as read_grid
from .data.grids.splitting import Split as Split, split_cells as split_cells
from .data.grids.streaming import stream as stream
from .data.io.ampsit import read_ampsit as read_ampsit
from .data.observations import Observations as Observations
from .data.periods import period_means as period_means
from .data.reading import read as read
from .data.selection import count_runs as count_runs
from .data.space import Parameter as Parameter, Space as Space
from .design.failure_analysis import failure_analysis as failure_analysis, failure_probability as failure_probability
from .design.ranges import Ranges as Ranges
from .design.reading_back import read_design as read_design
from .design.run_folders import write_runs as write_runs
from .design.space_filling import latin_hypercube as latin_hypercube, make_design as make_design
from .emulator import Emulator as Emulator, Prediction as Prediction, from_function as from_function
from .errors import (
    CheckpointError as CheckpointError,
    DataError as DataError,
    EmulatorError as EmulatorError,
    EmulatorWarning as EmulatorWarning,
)
from .export.exporting import export_emulator as export_emulator
from .history_matching.conflicts import conflicts as conflicts
from .history_matching.induced_constraints import (
    induced_constraints as induced_constraints,
    rank_observations as rank_observations,
)
from .history_matching.match import (
    history_match as history_match,
    implausibility as implausibility,
    within_limits as within_limits,
)
from .history_matching.next_wave import next_wave as next_wave
from .history_matching.nroy_sampling import sample_nroy as sample_nroy
from .history_matching.optical_depth import projections as projections
from .history_matching.waves.study import Study as Study
from .optimisation.optimise import optimise as optimise
from .report.page import write_report as write_report
from .runs.batches import Waiting as Waiting
from .runs.by_hand import record_runs as record_runs
from .runs.program import Program as Program
from .sensitivity.fast import fast as fast
from .sensitivity.importance import (
    convergence as convergence,
    importance as importance,
    permutation_importance as permutation_importance,
)
from .sensitivity.morris import morris as morris, one_at_a_time as one_at_a_time
from .sensitivity.one_at_a_time_runs import rank_one_at_a_time as rank_one_at_a_time
from .sensitivity.ranking import rank_inputs as rank_inputs
from .sensitivity.regional import monte_carlo_filter as monte_carlo_filter, nroy_sensitivity as nroy_sensitivity
from .sensitivity.screening import reduced_space as reduced_space, screen as screen
from .sensitivity.shapley import shapley as shapley, to_explanation as to_explanation
from .sensitivity.shapley_effects import shapley_effects as shapley_effects
from .sensitivity.sobol import sobol as sobol
from .training.combining import combine as combine, free as free
from .training.derived_outputs import derive as derive
from .training.fit import fit as fit
from .training.rolled_out import rolled_out as rolled_out
from .training.tuning import tune as tune
from .validation.cross_validation import holdout as holdout, k_fold as k_fold, leave_one_out as leave_one_out
from .validation.error_model import draw as draw
from .validation.grids import grid_scores as grid_scores, predict_grid as predict_grid
from .validation.rollout import rollout as rollout
from .validation.rollout_scores import rollout_scores as rollout_scores
from .validation.scores import confusion as confusion
