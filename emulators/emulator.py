"""`Emulator`: the one class between users' named, physical values and a predictor's tensors."""

from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import Device, gathered, resolve_device, shrinking
from emulators.core.files import PathLike
from emulators.core.progress import progress
from emulators.data.ensemble import LARGE_TABLE, Ensemble
from emulators.data.fields import Field, Layout, flatten
from emulators.data.held_out import HeldOutErrors
from emulators.data.io.table import tidy
from emulators.data.names import refuse_repeats
from emulators.data.observations import Observations, Observed, as_observations
from emulators.data.reading import Rows, as_matrix
from emulators.data.space import Space, SpaceLike, as_space, recorded_space
from emulators.data.sums import WeightedSum, with_sums, without_sums
from emulators.data.units import units_conflict
from emulators.errors import DataError, EmulatorError, check_type, counted, listing, unknown, warn
from emulators.models import MODELS
from emulators.models.auto import Blend
from emulators.models.base import CHUNK_BYTES, Choice, Moments, Predictor
from emulators.models.budgets import Budgeted, Projection
from emulators.models.derived import Summed
from emulators.models.principal_components import Basis, Expanded, reduced_columns, reduced_outputs
from emulators.models.scaling import Output
from emulators.models.stepped import Dynamics

COMBINED, FREED = "combined", "freed"
"""The `model` of an emulator that is made of others."""
ROLLED_OUT = "rolled_out"
"""That of an emulator of whole rollouts."""
MOST_FIELD_BYTES = 16e9
LEAST_CHUNK_BYTES = 24 * 2**20


class Prediction(NamedTuple):
    """What `Emulator.predict` returns: a variable for each output, over `row` and then its own dimensions.

    Attributes:
        mean: The predicted means, in the outputs' own units.
        sd: The standard deviations, for a new run of the simulator, so with any nugget included.

    Example:
        >>> emulator = em.from_function(lambda x: (2 * x, 0.5 + 0 * x), {"a": (0, 1)})
        >>> emulator.predict({"a": [0.25, 0.5]}).to_frame().to_dict("list")
        {'y_mean': [0.5, 1.0], 'y_sd': [0.5, 0.5]}
    """

    mean: xr.Dataset
    sd: xr.Dataset

    def to_frame(self) -> pd.DataFrame:
        """The prediction as one table.

        Returns:
            Columns `<output>_mean` and `<output>_sd`. A field has a pair for each cell, as `v[level=2]_mean`.
        """
        mean, sd = (flatten(part) for part in self)
        pairs = np.empty((len(mean), 2 * mean.shape[1]), order="F")  # A frame's own layout.
        pairs[:, ::2], pairs[:, 1::2] = mean, sd
        return pd.DataFrame(pairs, mean.index, [f"{name}_{kind}" for name in mean for kind in self._fields], copy=False)


class PredictedRows(NamedTuple):
    """The means and sds (rows, columns) of some of the rows to predict."""

    rows: slice
    mean: np.ndarray
    sd: np.ndarray


class Block(NamedTuple):
    """Some of an emulator's columns, and all the inputs that they depend on. An input of several blocks is shared.

    Attributes:
        label: Such as `pft=3`; or, for a part of a combined emulator, its first output.
        inputs: Positions in `Emulator.inputs`. For a freed emulator, they are in the order of the tied one's inputs.
        columns: Positions among the columns of `Emulator.moments`, in ascending order.
    """

    label: str
    inputs: list[int]
    columns: list[int]


class Component(NamedTuple):
    """Another emulator's part in a combined or freed one."""

    label: str
    emulator: "Emulator"
    inputs: list[int]
    """The position of each of its inputs among those of the whole."""
    own: list[int]
    """Its columns that are used."""
    columns: list[int]
    """Their positions among those of the whole."""


class Validations(UserDict[str, Any]):
    """Validation results by method. Those of a checkpoint are unpacked on first use, as that is most of a load."""

    def __getitem__(self, method: str) -> xr.Dataset:
        if method == "leave_one_out" and method not in self.data:  # With no closed form, the fit's own scores serve.
            method = "held_back"
        if isinstance(self.data[method], partial):
            self.data[method] = self.data[method]()
        return self.data[method]


@dataclass(eq=False, repr=False)
class Emulator:
    """A fast stand-in for a simulator: from named inputs to a mean and a standard deviation of each output.

    Make one with `fit`, `load`, `from_function`, `combine` or `free`. `predict` works with names; `moments` and
    `means` with tensors of shape (rows, inputs) and (rows, columns). There is a column for each scalar output and
    for each unmasked cell of a field. All values are in physical units.

    Attributes:
        predictor: The frozen `torch` module, from float64 (rows, inputs) to a mean and a variance (rows, columns).
        space: The inputs' ranges, scales and units. `inputs` has their names, in order.
        specs: The outputs' units, transforms and bounds. `outputs` has their names, and `layout` their columns.
        device: Where it predicts. `to` moves it.
        model: The model's name, such as `gp`; or `function`, `combined` or `freed`.
        settings: The model's settings.
        seed: That of the fit.
        data: The training runs, of which a large table's checkpoint keeps a sample. A wrapped function has None,
            and so has a combination of emulators that were fitted to different runs.
        failures: The outputs that could not be fitted, and why.
        validation: Held-out predictions and scores, by method, each as `k_fold` returns them. They are saved too.
        config: The resolved configuration of the command that trained it.
        given_components: The number of principal components, for the fields where the user chose it.
        choice: Which `model` was chosen by `auto`, and the `reason`.
        held_out: The fit's errors (runs, columns) on runs that it had not seen, from which the error model is made.
        parts: The emulators that a combined or freed one is made of. `blocks` has the structure that they give it.
        grids: The fields of such an emulator, which may have no `data` to hold them.
        dynamics: For an emulator with state, how `rollout` steps it. `state` lists the outputs that feed the next step.

    Example:
        >>> runs = pd.DataFrame({"a": np.linspace(0, 1, 20)}).eval("y = 2 * a")
        >>> emulator = em.fit(em.read(runs, ["a"], ["y"]), "bayesian_ridge")
        >>> emulator.inputs, emulator.outputs, list(emulator.validation)
        (['a'], ['y'], ['held_back'])
        >>> emulator.predict({"a": [0.25, 0.5]}).mean["y"].round(3).values.tolist()
        [0.5, 1.0]
    """

    predictor: Predictor
    space: Space
    specs: list[Output]
    device: torch.device
    model: str = "function"
    settings: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    data: Ensemble | None = None
    failures: dict[str, str] = field(default_factory=dict)
    validation: Validations = field(default_factory=Validations)
    config: dict[str, Any] = field(default_factory=dict)
    given_components: Mapping[str, int] = field(default_factory=dict)
    choice: Choice | None = None
    held_out: HeldOutErrors | None = None
    parts: Sequence[Component] = ()
    grids: Mapping[str, Field] = field(default_factory=dict)
    dynamics: Dynamics | None = None

    @property
    def state(self) -> list[str]:
        """The outputs that feed the next step. Each has an input such as `previous(VegC)`."""
        return list(self.dynamics.state) if self.dynamics else []

    @property
    def forcing(self) -> list[str]:
        """The inputs that a rollout must be given: all but the previous state and the lagged ones."""
        return self.inputs[: len(self.space) - len(self.state) - len(self.dynamics.lagged if self.dynamics else ())]

    @property
    def chosen_model(self) -> str:
        """The model that predicts: the one that `auto` chose, unless it made a blend."""
        return self.choice.model if self.choice and self.choice.model in MODELS else self.model

    @property
    def inputs(self) -> list[str]:
        return self.space.names

    @property
    def outputs(self) -> list[str]:
        return [spec.name for spec in self.specs]

    @property
    def units(self) -> dict[str, str]:
        return {spec.name: spec.units for spec in self.specs}

    def units_of(self, names: Sequence[str]) -> list[str]:
        units = self.units
        return [units[name] for name in names]

    @cached_property
    def layout(self) -> Layout:
        """The predictor's columns. `layout.names` names them, and `layout.fold` gives each output its dimensions."""
        return Layout(self.outputs, self.grids if self.data is None else self.data.fields)

    @property
    def fields(self) -> dict[str, Field]:
        return self.layout.fields

    @property
    def bases(self) -> dict[str, Basis]:
        """Each field's map from its scores to its cells."""
        parts = self.predictor.parts if isinstance(self.predictor, Expanded) else {}
        return {name: basis for name, (basis, _) in parts.items()}

    @property
    def components(self) -> dict[str, int]:
        """How many principal components each field has. Each is emulated twice: as it is, and rotated."""
        return {name: len(basis.loadings) // 2 for name, basis in self.bases.items()}

    @property
    def reduced(self) -> "Emulator":
        """This emulator short of its fields' cells: it predicts the scalars, then each field's scores."""
        if not isinstance(self.predictor, Expanded):
            return self
        specs = reduced_outputs(self.specs, {name: 2 * count for name, count in self.components.items()})
        return replace(self, predictor=self.predictor.reduced, specs=specs, parts=())

    @cached_property
    def blocks(self) -> list[Block]:
        """Which inputs each column depends on. Every column is in one block, and a fitted emulator has only one.

        A derived output joins the block that has all its terms, or else makes one that reads all their inputs.
        """
        if not self.parts:
            return [Block("", list(range(len(self.space))), list(range(self.layout.size)))]
        found: dict[str, Block] = {}

        def add(label: str, inputs: Iterable[int], columns: Iterable[int]) -> None:
            old = found.get(label, Block(label, [], []))
            found[label] = Block(label, list(dict.fromkeys([*old.inputs, *inputs])), sorted([*old.columns, *columns]))

        for part in self.parts:
            if self.model == FREED:
                add(part.label, part.inputs, part.columns)
                continue
            for label, inputs, columns in part.emulator.blocks:
                add(label or part.label, (part.inputs[i] for i in inputs), (part.columns[i] for i in columns))
        for name, total in self.derived.items():
            terms = set(total.on(self.layout)[0].tolist())
            used = [block for block in found.values() if terms.intersection(block.columns)]
            inputs = [i for block in used for i in block.inputs]
            add(used[0].label if len(used) == 1 else name, inputs, self.positions([name]))
        return list(found.values())

    @shrinking
    def block_moments(self, block: Block, x: Tensor) -> Moments:
        """As `moments`, for one block alone and at its own cost.

        Args:
            block: One of `blocks`.
            x: (rows, the block's inputs), in the order of `block.inputs`.

        Returns:
            The mean and the variance, each (rows, the block's columns).

        Raises:
            DataError: If `x` is not a tensor of that shape.
        """
        x = self._checked(x, len(block.inputs))
        if (key := (self.device, *block.columns)) not in self._selections:
            rest = self.tensor(self.space.lower)
            self._selections[key] = self.predictor.selected(block.columns), rest, self.tensor(np.array(block.inputs))
        predictor, rest, inputs = self._selections[key]
        return predictor.in_chunks(
            x, lambda own: predictor(rest.expand(len(own), -1).index_copy(1, inputs.long(), own))
        )

    @cached_property
    def _selections(self) -> dict[tuple, tuple[Predictor, Tensor, Tensor]]:
        return {}

    @property
    def tied(self) -> "Emulator | None":
        """The emulator that `free` was given. Any other has None, as has one to which `derive` has since added.

        One evaluation of it gives every block's outputs: for each block, `moments(x)[:, block.columns]` is
        `tied.moments(x[:, block.inputs])[:, tied_columns[block.columns]]`.
        """
        return self.parts[0].emulator if self.model == FREED and self.parts and not self.derived else None

    @property
    def tied_columns(self) -> np.ndarray:
        """For each column of a freed emulator, the column of `tied` that it comes from."""
        return np.sort(np.concatenate([part.own for part in self.parts]))

    @property
    def derived(self) -> dict[str, WeightedSum]:
        """The outputs that `derive` added. They come last."""
        reduced = self.reduced.predictor
        return reduced.sums if isinstance(reduced, Summed) else {}

    @property
    def underived(self) -> "Emulator":
        """This emulator as it was fitted, without derived outputs."""
        if not (names := list(self.derived)):
            return self
        results = {method: result.drop_sel(output=names, errors="ignore") for method, result in self.validation.items()}
        return replace(
            self._summing({}),
            data=self.data and without_sums(self.data, names),
            held_out=self.held_out and self.held_out.first(self.layout.size - len(names)),
            validation=Validations(results),
        )

    def with_sums(self, sums: Mapping[str, WeightedSum]) -> "Emulator":
        """With further derived outputs, whose variance factors are known. It has no held-out errors of those.

        A sum is left out if any of its parts could not be fitted.
        """
        sums = {name: total for name, total in sums.items() if total.weights.keys() <= set(self.outputs)}
        return replace(
            self._summing(self.derived | sums),
            data=self.data and with_sums(self.data, sums, self.layout),
            held_out=None if sums else self.held_out,
            validation=Validations(self.validation.data),
        )

    def _summing(self, sums: Mapping[str, WeightedSum]) -> "Emulator":
        """With the predictor and the specs of just these derived outputs."""
        specs, predictor = self.specs[: len(self.specs) - len(self.derived)], self.reduced.predictor
        predictor = predictor.base if isinstance(predictor, Summed) else predictor
        if sums:
            predictor = Summed(predictor, sums, reduced_columns([spec.name for spec in specs], self.bases), self.device)
            specs += [Output(name, total.units) for name, total in sums.items()]
        if self.bases:
            predictor = Expanded(predictor, [spec.name for spec in specs], list(self.bases.values()))
        return replace(self, predictor=predictor, specs=specs)

    @property
    def budgeted(self) -> Budgeted | None:
        """The part of a fitted emulator's predictor that closes its budgets, if it has any."""
        predictor = self.predictor.reduced if isinstance(self.predictor, Expanded) else self.predictor
        predictor = predictor.base if isinstance(predictor, Summed) else predictor
        return predictor if isinstance(predictor, Budgeted) else None

    @property
    def budgets(self) -> list[str]:
        """Those that were given to `fit`, and hold in every prediction."""
        return [budget.text for budget in self.budgeted.projection.budgets] if self.budgeted else []

    @cached_property
    def projections(self) -> list[tuple[Projection, list[int], list[int]]]:
        """Those onto its own budgets or its parts', each with the places of its inputs and of its `columns` here."""
        if self.budgeted:
            projection = self.budgeted.projection
            scalars = self.positions([name for name in self.outputs if name not in self.fields])
            return [(projection, list(range(len(self.space))), [scalars[i] for i in projection.used])]
        found = []
        for part in self.parts:
            places = dict(zip(part.own, part.columns, strict=True))
            for projection, inputs, columns in part.emulator.projections:
                if places.keys() >= set(columns):
                    found.append((projection, [part.inputs[i] for i in inputs], [places[i] for i in columns]))
        return found

    @property
    def unbudgeted(self) -> "Emulator":
        """With the model's own predictions: no budgets, and no derived outputs. Its scores are not of those."""
        return self.underived._reducing_to(self.budgeted.base) if self.budgeted else self.underived

    def with_budgets(self, projection: Projection, factor: Tensor) -> "Emulator":
        """With its scalars projected, as `Budgeted` does. This comes before any derived outputs."""
        return self._reducing_to(Budgeted(self.reduced.predictor, projection, factor, self.training_data().x))

    def _reducing_to(self, reduced: Predictor) -> "Emulator":
        bases = list(self.bases.values())
        return replace(self, predictor=Expanded(reduced, self.outputs, bases) if bases else reduced)

    @property
    def blend(self) -> pd.DataFrame:
        """Each model's share of each output, or of each score of a field. Only `auto` has more than one."""
        reduced = self.unbudgeted.reduced
        if not isinstance(inner := getattr(reduced.predictor, "inner", None), Blend):
            return pd.DataFrame({self.chosen_model: 1.0}, reduced.outputs)
        return pd.DataFrame(inner.weights.T.cpu().numpy(), reduced.outputs, list(inner.parts))

    def to(self, device: Device) -> "Emulator":
        """Move to another device, in place.

        Args:
            device: `auto`, `cpu`, `cuda`, or one such as `cuda:1`.

        Returns:
            This emulator.

        Raises:
            EmulatorError: If there is no such device.
        """
        self.device = resolve_device(device)
        self.predictor.to(self.device)
        for part in self.parts:
            part.emulator.to(self.device)
        return self

    def predict(self, rows: Rows) -> Prediction:
        """Predict every output. One warning counts the rows outside the training range, and another any NaN rows.

        Args:
            rows: A table, file or Dataset that names the inputs; or an array (rows, inputs) in the order of `inputs`.

        Returns:
            `mean` and `sd`, each with a variable for each output, over `row` and then its own dimensions.

        Raises:
            DataError: If the rows cannot be read, or lack an input.
            EmulatorError: If the fields of so many rows would take more than 16 GB.
        """
        if self.state and isinstance(rows, Ensemble) and not set(self.inputs) <= set(rows.inputs):
            raise DataError(f"One step needs {listing(self.inputs, 30)}. To step through a grid's years, use rollout.")
        x, labels = as_matrix(rows, self.space)
        if len(x) * (each := 16 * sum(own.grid.size for own in self.fields.values())) > MOST_FIELD_BYTES:
            raise EmulatorError(
                f"The fields of {counted(len(x), 'row')} would take {len(x) * each / 1e9:,.0f} GB. "
                f"Predict at most {int(MOST_FIELD_BYTES / each):,} rows at a time."
            )
        return Prediction(*(self.labelled(values, labels) for values in self.predict_columns(x)))

    def predict_columns(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `predict`, from a float64 array (rows, inputs) to the mean and sd as arrays (rows, columns)."""
        ((_, mean, sd),) = self.predict_blocks(x, max(1, len(x)))
        return mean, sd

    def predict_blocks(self, x: np.ndarray, size: int) -> Iterator[PredictedRows]:
        """As `predict_columns`, for `size` rows at a time. The warnings come after the last block."""
        watch, missing, unclosed = RangeWatch(self), 0, 0
        watch.see_array(x)
        evaluate = self.predictor.rough if len(x) > LARGE_TABLE else self.predictor
        # Larger chunks are quicker for a large field, but the work should not outweigh its result.
        memory = int(np.clip(4 * len(x) * self.layout.size, LEAST_CHUNK_BYTES, CHUNK_BYTES))

        @shrinking
        @torch.no_grad()
        def block(rows: slice, update: Callable[[int], None]) -> PredictedRows:
            own, step = x[rows], self.predictor.chunk_rows(self.device, memory)
            if self.fields:
                mean, sd = np.empty((2, len(own), self.layout.size))
            else:  # Each output's values lie together.
                mean, sd = np.empty((2, self.layout.size, len(own))).transpose(0, 2, 1)
            for start in range(0, len(own), step):
                update(rows.start + start)
                part = slice(start, start + step)
                # A table is stored by column. Turning it would take as long as a small net does, so it stays so.
                moments = evaluate(torch.from_numpy(own[part].copy(order="K")).to(self.device, torch.float64))
                mean[part], sd[part] = moments[0].cpu().numpy(), moments[1].sqrt().cpu().numpy()
                del moments  # Or they would be held while the next are made.
            return PredictedRows(rows, mean, sd)

        with progress("Predicting", len(x)) as update:
            for start in range(0, max(1, len(x)), size):
                found = block(slice(start, min(start + size, len(x))), update)
                if np.isnan(found.mean.sum()):
                    missing += int(np.isnan(found.mean).any(axis=1).sum())
                unclosed += self._unclosed(x[found.rows], found.mean)
                yield found
        watch.warn()
        if unclosed:
            warn(f"In {counted(unclosed, 'row')} the inputs leave no way to close a budget within the outputs' bounds.")
        if missing:
            warn(f"The prediction is NaN in {counted(missing, 'row')}. Look for missing inputs.")

    def _unclosed(self, x: np.ndarray, mean: np.ndarray) -> int:
        each = [
            projection.is_open(self.tensor(x[:, inputs]), self.tensor(mean[:, columns]))
            for projection, inputs, columns in self.projections
            if projection.reads_inputs
        ]
        return int(torch.stack(each).any(dim=0).sum()) if each else 0

    def save(self, path: PathLike) -> None:
        """Write a checkpoint: one safetensors file, which appears only once it is whole. `load` opens it.

        Args:
            path: The file. One that is already there is replaced.

        Raises:
            EmulatorError: If the emulator wraps a function, or the file cannot be written.
        """
        from emulators.checkpoint.storage import save

        save(self, path)

    @property
    def chunk_rows(self) -> int:
        return self.predictor.chunk_rows(self.device)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.float64, device=self.device)

    @shrinking
    def moments(self, x: Tensor) -> Moments:
        """Predict on tensors, in chunks and with no check of the training range. Gradients flow.

        Args:
            x: (rows, inputs), in the order of `inputs`.

        Returns:
            The mean and the variance, each (rows, columns), as float64 on the emulator's device.

        Raises:
            DataError: If `x` is not a tensor of that shape.
        """
        return self.predictor.in_chunks(self._checked(x))

    @shrinking
    def means(self, x: Tensor, *, exact: bool = True) -> Tensor:
        """As `moments`, but the mean alone, which can cost far less.

        Args:
            x: (rows, inputs), in the order of `inputs`.
            exact: If not, a model may work in float32, with no gradient.

        Returns:
            (rows, columns).

        Raises:
            DataError: If `x` is not a tensor of that shape.
        """
        parts = self._checked(x).split(self.chunk_rows)
        return gathered(([self.predictor.mean(part, exact=exact)] for part in parts), len(x))[0]

    def _checked(self, x: Tensor, inputs: int | None = None) -> Tensor:
        inputs = len(self.space) if inputs is None else inputs
        if not isinstance(x, Tensor) or x.shape[1:] != (inputs,):
            raise DataError(f"Expected a tensor of shape (rows, {inputs}). predict takes other forms.")
        return x.to(self.device, torch.float64)

    def positions(self, names: Sequence[str], units: Sequence[str] = ()) -> list[int]:
        """Where outputs are among the columns of `moments`.

        Args:
            names: Of outputs.
            units: Those that the caller has each in. Where both sides state them, they must agree.

        Returns:
            A position for each scalar, and for each unmasked cell of a field, in the order of `names`.

        Raises:
            DataError: If an output is unknown, could not be fitted, or is emulated in other units.
        """
        own_units = self.units
        for name, given in zip_longest(names, units):
            if name in self.failures:
                raise DataError(f"Output {name!r} could not be fitted: {self.failures[name]}.")
            if name not in own_units:
                raise DataError(unknown("emulated output", name, own_units))
            own = own_units[name]
            if units_conflict(given, own):
                raise DataError(
                    f"{name!r} is given in {given!r} but emulated in {own!r}. Convert it, or spell both the same way."
                )
        return self.layout.positions(names)

    @property
    def typical_runs(self) -> Ensemble:
        """Rows with the spread of each input and each output: the training runs, unless it is made of others.

        Then each input is shuffled by itself, as tied runs cover only a diagonal. So `y` is not what `x` gives.
        """
        if not (self.parts or self.model == ROLLED_OUT) or self.held_out is None:
            return self.training_data()
        x, y = (self.data.x, self.data.columns(self.outputs)) if self.data else (self.held_out.x, self.held_out.true)
        x = np.random.default_rng(0).permuted(x, axis=0)
        return Ensemble(self.space, self.outputs, [""] * len(x), x, y, fields=self.fields)

    def training_data(self) -> Ensemble:
        if self.model == ROLLED_OUT:
            raise EmulatorError(
                "This emulator rolls out another, so it has no training runs, and cannot be saved or exported. "
                "Use the one with state that it was made from."
            )
        if self.data is None and self.held_out:
            raise EmulatorError(
                "This emulator combines parts that were not all fitted to the same runs, so it has no training runs "
                "of its own. Use one of the parts."
            )
        if self.data is None:
            raise EmulatorError("This emulator wraps a function: it has no training runs, and cannot be saved.")
        return self.data

    def strictest_validation(self, outputs: Sequence[str] = (), *, test: bool = False) -> xr.Dataset | None:
        """The least flattering recorded result that has these outputs. With `test`, separate test runs count too."""
        methods = ["holdout"] * test + ["k_fold", "held_back", "leave_one_out"]
        recorded = (self.validation[method] for method in methods if method in self.validation)
        return next((result for result in recorded if set(outputs) <= set(result["output"].values)), None)

    @cached_property
    def row_dim(self) -> str:
        """A prediction's first dimension: `row`, unless an output has taken that name."""
        dim = "row"
        while dim in self.outputs or any(dim in (*own.dims, *own.grid.coords) for own in self.fields.values()):
            dim += "_"
        return dim

    def attrs_of(self, spec: Output) -> dict[str, Any]:
        """The attributes of an output's predictions."""
        own = self.fields[spec.name].grid.attrs if spec.name in self.fields else {}
        return own | ({"units": spec.units} if spec.units else {})

    def labelled(self, values: np.ndarray, labels: pd.Index) -> xr.Dataset:
        """An array (rows, columns) as one part of a `Prediction`."""
        dataset = self.layout.fold(values, [self.row_dim], {self.row_dim: row_labels(labels)})
        for spec in self.specs:
            dataset.variables[spec.name].attrs = self.attrs_of(spec)
        return dataset

    def __repr__(self) -> str:
        runs = "" if self.data is None else f", {counted(len(self.data), 'run')}"
        model = f"{self.model}: {self.choice.model}" if self.choice else self.model
        return f"Emulator({model}{runs}, {self.device}: {listing(self.inputs, 4)} -> {listing(self.outputs, 4)})"


def from_function(
    function: Callable[[Tensor], Tensor | Moments],
    space: SpaceLike,
    outputs: Sequence[str] = ("y",),
    *,
    device: Device = "cpu",
) -> Emulator:
    """Wrap a function as an emulator, so that every analysis can run on it.

    Args:
        function: From a float64 tensor (rows, inputs) to exact values (rows, outputs), or to a pair of mean and sd.
        space: Its inputs, in order: a `Space`, or bounds by name.
        outputs: The names of its columns.
        device: Where the function gets its tensors.

    Returns:
        An `Emulator` with no training runs, which cannot be saved or cross-validated.

    Raises:
        DataError: If the space is not valid, or an output's name is repeated.
        EmulatorError: If there is no such device; and on prediction, if the function returns another shape.

    Example:
        >>> product = em.from_function(lambda x: x[:, 0] * x[:, 1], {"a": (0, 1), "b": (2, 5)})
        >>> product.predict({"a": [0.5], "b": [3]}).mean["y"].item()
        1.5
    """
    names = [tidy(name) for name in ([outputs] if isinstance(outputs, str) else outputs)]
    refuse_repeats(names, "Outputs")
    predictor = FunctionPredictor(function, len(names))
    return Emulator(predictor, as_space(space), [Output(name) for name in names], torch.device("cpu")).to(device)


class FunctionPredictor(Predictor):
    """A plain function, which returns exact values or a pair of mean and standard deviation."""

    def __init__(self, function: Callable[[Tensor], Tensor | Moments], outputs: int):
        super().__init__()
        self.function, self.outputs = function, outputs

    def forward(self, x: Tensor) -> Moments:
        # The copy protects the caller's rows from a function that works in place.
        result = self.function(x.clone())
        if isinstance(result, tuple):
            mean, sd = result
            return self._checked(mean, x), self._checked(sd, x) ** 2
        mean = self._checked(result, x)
        return mean, torch.zeros_like(mean)

    def _checked(self, values: Tensor, x: Tensor) -> Tensor:
        values = torch.as_tensor(values, dtype=x.dtype, device=x.device)
        values = values[:, None] if values.ndim == 1 else values
        if values.shape != (len(x), self.outputs):
            raise EmulatorError(
                f"The function must return shape (rows, outputs), here {(len(x), self.outputs)}, "
                f"but returned {tuple(values.shape)}."
            )
        return values


def as_limits(emulator: Emulator, limits: Observations | Observed) -> Observations:
    """Limits on some of an emulator's scalar outputs, in its units."""
    check_type("emulator", emulator, Emulator)
    limits = as_observations(limits).spelt_as(emulator.outputs)
    emulator.positions(limits.names, limits.units)
    if fields := [name for name in limits.names if name in limits.fields or name in emulator.fields]:
        raise DataError(
            f"Limits are for outputs that are one number a run, and {listing(fields)} is a field. "
            "Only history_match takes an observed field."
        )
    return limits


def drawn_space(emulator: Emulator, region: object) -> Space:
    """The emulator's space, with the ranges and scales that a history match drew from, if `region` is one."""
    if not isinstance(region, xr.Dataset) or not {"points", "input", "lower", "upper", "scale"} <= {*region.variables}:
        return emulator.space
    drawn = recorded_space(region)
    shared = [name for name in drawn.names if name in emulator.space]
    return emulator.space.updated(drawn.select(shared)) if shared else emulator.space


def row_labels(labels: pd.Index) -> pd.Index:
    return labels.to_flat_index().rename(None)


def chunks(total: int, size: int, description: str) -> Iterator[slice]:
    """Slices that cover `total` rows, with a progress bar."""
    with progress(description, total) as update:
        for start in range(0, total, size):
            update(start)
            yield slice(start, min(start + size, total))


class RangeWatch:
    """Counts rows outside the training range over many chunks, for one warning at the end."""

    def __init__(self, emulator: Emulator):
        self.names = np.array(emulator.inputs, dtype=object)
        low, high = _supported_range(emulator)
        self.low, self.high = emulator.tensor(low), emulator.tensor(high)
        self.rows = torch.zeros((), dtype=torch.int64, device=emulator.device)
        self.inputs = torch.zeros_like(self.low, dtype=torch.bool)

    def see(self, x: Tensor) -> None:
        # As numbers: torch's CPU reductions over booleans are several times slower.
        excess = (x.clamp(self.low, self.high) - x).abs_().nan_to_num_()
        self.rows += excess.sum(dim=1).count_nonzero()
        self.inputs |= excess.sum(dim=0) > 0

    def see_array(self, x: np.ndarray) -> None:
        """For rows on the host, where comparisons are the quicker way."""
        low, high = self.low.cpu().numpy(), self.high.cpu().numpy()
        outside = (x < low) | (x > high)
        if outside.any():
            self.add(int(outside.any(axis=1).sum()), np.asarray(outside.any(axis=0)))

    def add(self, rows: int, inputs: np.ndarray) -> None:
        self.rows += rows
        self.inputs |= torch.from_numpy(inputs).to(self.inputs.device)

    def warn(self) -> None:
        if rows := int(self.rows):
            names = listing(self.names[self.inputs.cpu().numpy()], 12)
            warn(f"The emulator extrapolates in {counted(rows, 'row')}: outside the training range of {names}.")


def common_range(
    parts: Sequence[Component], inputs: int, range_of: Callable[[Emulator], tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """For each input, the overlap of the ranges of the parts that have it."""
    low, high = np.full(inputs, -np.inf), np.full(inputs, np.inf)
    for part in parts:
        least, most = range_of(part.emulator)
        low[part.inputs], high[part.inputs] = np.fmax(low[part.inputs], least), np.fmin(high[part.inputs], most)
    return low, np.maximum(low, high)


def _supported_range(emulator: Emulator) -> tuple[np.ndarray, np.ndarray]:
    """The runs' range. No design touches its bounds, so a gap of a few runs' spacing up to them is included."""
    space, data = emulator.space, emulator.data
    if emulator.parts or data is None:
        return common_range(emulator.parts, len(space), _supported_range)
    low, high = data.extent
    share = min(0.1, 5 / (data.sampled_from or len(data)))
    below, above = low - share * (high - low), high + share * (high - low)
    for i, parameter in enumerate(space):
        if parameter.scale == "log":
            below[i], above[i] = low[i] * (low[i] / high[i]) ** share, high[i] * (high[i] / low[i]) ** share
        if parameter.scale == "switch":
            below[i], above[i] = low[i].round(), high[i].round()
    return np.minimum(low, np.maximum(below, space.lower)), np.maximum(high, np.minimum(above, space.upper))
