"""The native export: a weights file for `runtime/emulators_parse.c`, and the sources and bindings that run it."""

import ctypes
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from emulators.data.grids.chains import previous
from emulators.data.space import Parameter, Space
from emulators.emulator import Emulator, RangeWatch
from emulators.errors import EmulatorError
from emulators.export.checking import CheckNotRun
from emulators.export.manifest import fingerprint
from emulators.models.auto import Blend
from emulators.models.base import Predictor, Selected
from emulators.models.budgets import Budgeted, Clip
from emulators.models.combined import Combined, Piece
from emulators.models.derived import CellSum, Summed
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.posterior import JITTER, ConditionedGP
from emulators.models.gp.predictor import GPPredictor
from emulators.models.linear import LinearPredictor
from emulators.models.mars import MarsPredictor
from emulators.models.nets.predictor import MOST_LOG_VARIANCE, NetPredictor
from emulators.models.principal_components import Basis, reduced_columns
from emulators.models.scaling import Output, Scaled, hermite_rule
from emulators.models.stepped import Stepped
from emulators.models.training_table import Constant
from emulators.models.trees.predictor import ForestPredictor

WEIGHTS = "emulator.weights"
RUNTIME = Path(__file__).parent / "runtime"
FLAGS = ("-std=c99", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
"""Those of `runtime/CMakeLists.txt`."""
FORMAT = 2
SIGNATURE = b"\x89EMU\r\n\x1a\n"
"""A copy that changes line ends, or drops the eighth bit, changes this."""
BAND = 32

# A name's position is its number in the file.
_FUNCTIONS = ("silu", "tanh", "relu", "matern52", "matern32", "rbf")
_SCALES = ("linear", "log", "switch", "category")
_TRANSFORMS = (None, "log", "sqrt", "logit")
_PARTS = ("linear", "gp", "net", "trees", "mars", "blend", "scaled", "combined", "summed", "stepped", "budgeted")


def write(emulator: Emulator, folder: Path) -> None:
    for source in RUNTIME.iterdir():
        shutil.copyfile(source, folder / source.name)
    write_weights(emulator, folder / WEIGHTS)


def run(folder: Path, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and sd in the precision of `x`, from the folder's weights and the runtime built from its sources."""
    with loaded(folder) as (runtime, model):
        x = np.ascontiguousarray(x)
        columns = runtime.emulator_column_count(model)
        mean, sd = np.empty((2, len(x), columns), x.dtype)
        predict = {"float64": runtime.emulator_predict, "float32": runtime.emulator_predict_float}[x.dtype.name]
        status = predict(model, ctypes.c_size_t(len(x)), x.shape[1], x.ctypes, columns, mean.ctypes, sd.ctypes, None)
        _refuse_error(runtime, status)
    return mean, sd


@contextmanager
def loaded(folder: Path) -> Iterator[tuple[ctypes.CDLL, ctypes.c_void_p]]:
    """The runtime, built from the folder's sources, and its handle on the folder's weights."""
    sources = tuple((name, (folder / name).read_bytes()) for name in sorted(path.name for path in RUNTIME.iterdir()))
    runtime, model = _built(os.environ.get("CC") or "cc", sources), ctypes.c_void_p()
    _refuse_error(runtime, runtime.emulator_load(os.fsencode(folder / WEIGHTS), ctypes.byref(model)))
    try:
        yield runtime, model
    finally:
        runtime.emulator_free(model)


def _refuse_error(runtime: ctypes.CDLL, status: int) -> None:
    if status < 0:
        raise EmulatorError(f"The native runtime refused: {runtime.emulator_message(status).decode()}")


@cache
def _built(compiler: str, sources: tuple[tuple[str, bytes], ...]) -> ctypes.CDLL:
    """The C runtime as a shared library, from each source's name and contents."""
    with tempfile.TemporaryDirectory(prefix="emulators-runtime-", ignore_cleanup_errors=True) as name:
        for file, contents in sources:
            Path(name, file).write_bytes(contents)
        units = [file for file, _ in sources if file.endswith(".c")]

        def build(*arguments: str) -> None:
            command = [*shlex.split(compiler), *FLAGS, "-fPIC", *arguments]
            subprocess.run(command, cwd=name, check=True, capture_output=True, text=True, errors="replace")

        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(partial(build, "-c"), units))
            build("-shared", *(f"{Path(unit).stem}.o" for unit in units), "-o", "runtime.so", "-lm")
            runtime = ctypes.CDLL(str(Path(name, "runtime.so")))
        except FileNotFoundError as error:
            raise CheckNotRun(f"there is no C compiler called {compiler}. Set CC to name one.") from error
        except subprocess.CalledProcessError as error:
            raise CheckNotRun(f"{compiler} could not build the runtime. {error.stderr.strip()[:600]}") from error
        except OSError as error:
            raise CheckNotRun(f"the runtime could not be built and loaded here: {error}") from error
    runtime.emulator_message.restype = runtime.emulator_fingerprint.restype = ctypes.c_char_p
    return runtime


def header(checksum: int, length: int) -> bytes:
    return SIGNATURE + struct.pack("<IIQ", FORMAT, checksum, length)


def write_weights(emulator: Emulator, path: Path) -> None:
    reduced = emulator.reduced
    with path.open("wb") as file:
        file.write(header(0, 0))
        out = _Writer(file)
        _inputs(out, emulator)
        out.text(fingerprint(emulator))
        _scales(out, emulator.space)
        out.whole(len(reduced.specs))
        _outputs(out, emulator)
        _state(out, emulator)
        _part(out, reduced.predictor, len(emulator.space), torch.ones(len(reduced.specs), dtype=torch.bool))
        file.seek(0)
        file.write(header(out.checksum, out.length))


class _Writer:
    def __init__(self, file: BinaryIO):
        self.file, self.checksum, self.length = file, 0, 0

    def _put(self, values: ArrayLike, dtype: str) -> None:
        self.raw(np.ascontiguousarray(np.asarray(values), dtype).ravel().data)

    def raw(self, data: bytes | memoryview) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self.length += self.file.write(data)

    def whole(self, *values: int) -> None:
        self._put(values, "<i4")

    def number(self, *values: float | Tensor) -> None:
        self._put([float(value) for value in values], "<f8")

    def array(self, values: ArrayLike, dtype: str = "<f8") -> None:
        self.whole(np.asarray(values).size)
        self._put(values, dtype)

    def indices(self, values: ArrayLike) -> None:
        self.array(values, "<i4")

    def text(self, text: str) -> None:
        if "\0" in text:
            raise EmulatorError(f"C cannot hold the NUL character in {text!r}. Remove it, and train again.")
        self.array(np.frombuffer(text.encode(errors="replace"), np.uint8), "u1")

    def layer(self, weights: Tensor, offsets: Tensor | None = None) -> None:
        """x -> x @ weights + offsets"""
        offsets = weights.new_zeros(weights.shape[1]) if offsets is None else offsets
        self.array(torch.cat([offsets.reshape(1, -1), weights]))

    def squares(self, weights: Tensor, offsets: Tensor | None = None) -> None:
        """x -> |x @ weights + offsets|², in bands of columns. Each band is stored without its last rows of zeros."""
        starts = range(0, weights.shape[1], BAND)
        self.whole(len(starts))
        for columns in (slice(start, start + BAND) for start in starts):
            used = weights[:, columns].ne(0).any(dim=1).nonzero()
            band = weights[: int(used[-1]) + 1 if len(used) else 0, columns]
            self.whole(*band.shape)
            self.layer(band, None if offsets is None else offsets[columns])


def _inputs(out: _Writer, emulator: Emulator) -> None:
    watch = RangeWatch(emulator)
    out.text(emulator.model)
    out.whole(len(emulator.space))
    for parameter, low, high in zip(emulator.space, watch.low, watch.high, strict=True):
        out.text(parameter.name)
        out.text(parameter.units)
        out.number(low, high)


def _scale(parameter: Parameter) -> int:
    return _SCALES.index("category" if parameter.categories else parameter.scale)


def _scales(out: _Writer, space: Space) -> None:
    """Each input's scale, and then the names of any categories."""
    out.indices([_scale(parameter) for parameter in space])
    for categories in space.categories.values():
        out.whole(len(categories))
        for category in categories:
            out.text(category)


def _undoing(out: _Writer, spec: Output) -> None:
    out.number(*spec.bounds)
    out.whole(_TRANSFORMS.index(spec.transform))
    out.number(*spec.frame)


def _loadings(out: _Writer, basis: Basis) -> None:
    out.layer(basis.loadings, basis.centre)
    out.layer(basis.squares, basis.residual)


def _outputs(out: _Writer, emulator: Emulator) -> None:
    """The predictor's values are the scalars, and then each field's scores."""
    nodes, weights = hermite_rule()
    out.whole(len(nodes))
    out.array(nodes)
    out.array(weights)
    out.whole(len(emulator.specs))
    places = reduced_columns(emulator.outputs, emulator.bases)
    for spec in emulator.specs:
        basis, values = places[spec.name]
        out.text(spec.name)
        out.text(spec.units)
        _undoing(out, spec)
        if basis is None:
            out.whole(values.start, 0)
            continue
        field = emulator.fields[spec.name]
        out.whole(values.start, field.grid.ndim)
        out.indices(field.grid.shape)
        out.whole(len(field), len(basis.loadings))
        out.indices(field.cells)
        _loadings(out, basis)


def _state(out: _Writer, emulator: Emulator) -> None:
    """The state's outputs; its inputs, and then the forcing; and how each of those is lagged."""
    own = [emulator.inputs.index(previous(name)) for name in emulator.state]
    forcing = [i for i in range(len(emulator.space)) if i not in own]
    out.whole(len(own))
    out.indices([emulator.outputs.index(name) for name in emulator.state])
    out.indices(own + forcing)
    if emulator.dynamics is None:
        return
    out.whole(emulator.dynamics.step)
    lags = {lag.name: (forcing.index(lag.source) + 1, lag.nearest, lag.furthest) for lag in emulator.dynamics.lagged}
    for i in forcing:
        out.whole(*lags.get(emulator.inputs[i], [0]))


def _part(out: _Writer, part: Predictor, inputs: int, needed: Tensor) -> None:
    """`needed` marks the values that count. The others may be given as 0."""
    match part:
        case _ if isinstance(part, Constant) or not needed.any():
            zeros = torch.zeros(inputs + 1, len(needed), dtype=torch.float64)
            _linear(out, zeros[1:], zeros[0], zeros[0])
        case LinearPredictor():
            _linear(out, part.slopes, part.intercept, part.variance)
        case GPPredictor():
            _gp(out, part, needed.nonzero()[:, 0].tolist())
        case NetPredictor():
            _net(out, part)
        case ForestPredictor():
            _trees(out, part, needed)
        case MarsPredictor():
            _mars(out, part)
        case Blend():
            _blend(out, part, inputs, needed)
        case Scaled():
            _scaled(out, part, needed)
        case Combined():
            _combined(out, part.pieces, needed)
        case Selected():
            _combined(out, [Piece(part, list(range(inputs)), list(range(len(needed))))], needed)
        case Summed():
            _summed(out, part, inputs, needed)
        case Stepped():
            _stepped(out, part, inputs, needed)
        case Budgeted():
            _budgeted(out, part, inputs, needed)
        case _:
            raise EmulatorError(f"The native runtime cannot run a {type(part).__name__}.")


def _blend(out: _Writer, blend: Blend, inputs: int, needed: Tensor) -> None:
    out.whole(_PARTS.index("blend"), len(blend.parts))
    out.array(blend.weights)
    out.array(blend.factor)
    for member, shares in zip(blend.parts.values(), blend.weights, strict=True):
        assert isinstance(member, Predictor)
        _part(out, member, inputs, needed & (shares > 0))


def _scaled(out: _Writer, scaled: Scaled, needed: Tensor) -> None:
    """A category's column is whether the input has its code, less a half."""
    own, parameters = scaled.inputs, list(scaled.space)
    out.whole(_PARTS.index("scaled"), len(own.owners))
    out.indices(own.owners)
    out.indices(own.codes.clip(0))
    out.indices([max(0, len(parameters[i].categories) - 1) for i in own.owners])
    out.indices([_scale(parameters[i]) for i in own.owners])
    out.array(np.where(own.codes < 0, own.centre.numpy()[own.owners], 0.5))
    out.array(np.where(own.codes < 0, own.gain.numpy()[own.owners], 1))
    out.array(scaled.centre)
    out.array(scaled.scale)
    for spec in scaled.specs:
        _undoing(out, spec)
    _part(out, scaled.inner, len(own.owners), needed & (scaled.scale > 0))


def _combined(out: _Writer, pieces: Sequence[Piece], needed: Tensor) -> None:
    """Pieces with the same weights, as the PFTs of one field have, share a source."""
    sources: dict[bytes, int] = {}
    uses = []
    for predictor, inputs, places in pieces:
        source, taken, width = predictor, list(range(len(places))), len(places)
        if isinstance(predictor, Selected):
            source, taken = predictor.whole, predictor.columns
            width = source(torch.ones(1, len(inputs), dtype=torch.float64))[0].shape[1]
        wanted = torch.zeros(width, dtype=torch.bool)
        wanted[torch.tensor(taken)[needed[places]]] = True
        own = _Writer(contents := BytesIO())
        own.whole(len(inputs), width)
        _part(own, source, len(inputs), wanted)
        uses.append((sources.setdefault(contents.getvalue(), len(sources)), inputs, taken, places))
    out.whole(_PARTS.index("combined"), len(sources))
    for written in sources:
        out.raw(written)
    out.whole(len(uses))
    for position, inputs, taken, places in uses:
        out.whole(position, len(places))
        for indices in (inputs, taken, places):
            out.indices(indices)


def _summed(out: _Writer, summed: Summed, inputs: int, needed: Tensor) -> None:
    sums = slice(summed.scalars, summed.scalars + len(summed.totals))
    inner = torch.cat([needed[: sums.start], needed[sums.stop :]])
    out.whole(_PARTS.index("summed"), len(summed.totals), summed.scalars)
    for total, counts in zip(summed.totals, needed[sums], strict=True):
        inner[total.used] |= counts
        out.whole(len(total.used))
        out.indices(total.used)
        out.array(total.slopes)
        out.number(*total.constants)
        out.whole(len(total.cells))
        for cells in total.cells:
            assert isinstance(cells, CellSum)
            inner[cells.scores] |= counts
            _undoing(out, cells.basis.spec)
            out.whole(cells.scores.start, *reversed(cells.basis.loadings.shape))
            _loadings(out, cells.basis)
            out.array(cells.weights[0])
    _part(out, summed.base, inputs, inner)


def _stepped(out: _Writer, stepped: Stepped, inputs: int, needed: Tensor) -> None:
    out.whole(_PARTS.index("stepped"), len(stepped.state_inputs))
    out.indices(stepped.state_inputs)
    out.indices(stepped.state_outputs)
    out.number(*stepped.bounds.T[stepped.state_outputs].ravel())
    _part(out, stepped.changes, inputs, needed)


def _budgeted(out: _Writer, budgeted: Budgeted, inputs: int, needed: Tensor) -> None:
    own, count, inner = budgeted.projection, len(budgeted.factor), needed.clone()
    out.whole(_PARTS.index("budgeted"), count, len(own.inputs), len(own.clips))
    out.indices(own.columns)
    out.indices(own.inputs)
    out.number(*own.bounds.T.ravel())
    out.layer(own.first.weights[:, :count], own.first.offsets[:count])
    out.layer(own.last.weights, own.last.offsets)
    out.layer(budgeted.mixing)
    for clip in own.clips:
        assert isinstance(clip, Clip)
        out.whole(clip.place, clip.lows + clip.highs)
        out.layer(clip.limits.weights, clip.limits.offsets)
        out.whole(clip.lows)
        out.array(clip.direction[:count])
    inner[own.used] = needed[own.used].any()
    _part(out, budgeted.base, inputs, inner)


def _linear(out: _Writer, slopes: Tensor, intercept: Tensor, variance: Tensor) -> None:
    out.whole(_PARTS.index("linear"))
    out.layer(slopes, intercept)
    out.array(variance)


def _gp(out: _Writer, gp: GPPredictor, outputs: list[int]) -> None:
    gp.keep_whiteners()
    kernel = next(name for name, known in KERNELS.items() if known == gp.kernel)
    out.whole(_PARTS.index("gp"), _FUNCTIONS.index(kernel), len(gp.x), len(outputs))
    for j in outputs:
        own = ConditionedGP(*(gp.get_buffer(name)[j] for name in ConditionedGP._fields))
        out.whole(j)
        out.number(gp.amplitude[j], gp.nugget[j] + JITTER)
        out.array(own.metric)
        out.layer(own.anchors.T[:-1], own.anchors[:, -1])
        # The rest take a row's correlations with the runs, followed by its inputs.
        out.layer(torch.cat([own.weights, own.trend[:-1]])[:, None], own.trend[-1])
        out.squares(own.whitener.T)
        out.squares(torch.cat([-own.projection.T, own.trend_root.T[:-1]]), own.trend_root[:, -1])


def _net(out: _Writer, net: NetPredictor) -> None:
    layers = [(net.get_buffer(f"weight{i}"), net.get_buffer(f"bias{i}")) for i in range(net.depth)]
    members, inputs = layers[0][0].shape[:2]
    out.whole(_PARTS.index("net"), _FUNCTIONS.index(net.activation), members, net.depth, len(net.curve))
    out.number(MOST_LOG_VARIANCE)
    out.indices([weight.shape[2] for weight, _ in layers])
    out.array(net.middle)
    out.array(net.gain)
    out.array(torch.nn.functional.pad(net.factors, (0, 0, 0, 3 - len(net.factors))))
    warps = torch.stack([warp.expand(members, 1, inputs) for warp in (net.slope, *net.curve)], dim=1)
    for i in range(members):
        out.array(warps[i])
        for weight, bias in layers:
            out.layer(weight[i], bias[i])


def _trees(out: _Writer, forest: ForestPredictor, needed: Tensor) -> None:
    """Forests that no needed output uses are never walked."""
    trees, width = forest.trees, forest.trees.value.shape[1]
    places = trees.order[forest.columns]
    places = torch.where(needed, places, places[needed][0])
    kept, forests = (places // width).unique(return_inverse=True)
    size = trees.roots.shape[1]
    out.whole(_PARTS.index("trees"), len(trees.left), len(kept), size, width)
    out.indices(trees.feature)
    out.array(trees.threshold, "<f4")
    out.indices(trees.left)
    out.array(trees.value, "<f4")
    out.indices(trees.roots[kept])
    out.indices(forests * width + places % width)
    trend = trees.trend[:, forest.columns] * forest.scale
    out.layer(trend[:-1], trend[-1] + forest.centre)
    out.array(forest.scale)
    out.array(forest.factors[0])
    out.array(forest.factors[1] * size / max(size - 1, 1))


def _mars(out: _Writer, mars: MarsPredictor) -> None:
    out.whole(_PARTS.index("mars"), *mars.inputs.shape[1:])
    out.indices(mars.inputs)
    out.indices(mars.hinged)
    out.array(mars.slopes)
    out.array(mars.offsets)
    out.array(mars.floor)
    for weights, root in zip(mars.weights, mars.root, strict=True):
        out.layer(weights[:, None])
        out.squares(root)
