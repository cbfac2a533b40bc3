"""The native export: a weights file for `runtime/emulators_parse.c`, and the C and Fortran sources that run it."""

import ctypes
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from emulators.composition import fitted_parts
from emulators.emulator import Emulator, RangeWatch
from emulators.errors import EmulatorError
from emulators.export.checking import CheckNotRun
from emulators.models.auto import Blend
from emulators.models.base import Predictor
from emulators.models.budgets import Budgeted, Clip
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.posterior import JITTER, ConditionedGP
from emulators.models.gp.predictor import GPPredictor
from emulators.models.linear import LinearPredictor
from emulators.models.mars import MarsPredictor
from emulators.models.nets.predictor import MOST_LOG_VARIANCE, NetPredictor
from emulators.models.principal_components import Expanded, reduced_columns
from emulators.models.scaling import Scaled, hermite_rule
from emulators.models.training_table import Constant
from emulators.models.trees.predictor import ForestPredictor

WEIGHTS = "emulator.weights"
RUNTIME = Path(__file__).parent / "runtime"
FLAGS = ("-std=c99", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
"""Those of `runtime/CMakeLists.txt`."""
FORMAT = 2
"""Format 2 adds categories, budgets and combined emulators. Weights that need nothing of it are written as format 1."""
SIGNATURE = b"\x89EMU\r\n\x1a\n"
"""A copy that changes line ends, or drops the eighth bit, changes this."""
BAND = 32

# A name's position is its number in the file.
_FUNCTIONS = ("silu", "tanh", "relu", "matern52", "matern32", "rbf")
_SCALES = ("linear", "log", "switch", "category")
_TRANSFORMS = (None, "log", "sqrt", "logit")
_PARTS = ("linear", "gp", "net", "trees", "mars", "blend")
_BUDGETS_MARK = 64


def write(emulator: Emulator, folder: Path) -> None:
    for source in RUNTIME.iterdir():
        shutil.copyfile(source, folder / source.name)
    write_weights(emulator, folder / WEIGHTS)


def run(folder: Path, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and sd in the precision of `x`, from the folder's weights and the runtime built from its sources."""
    sources = tuple((name, (folder / name).read_bytes()) for name in sorted(path.name for path in RUNTIME.iterdir()))
    runtime = _built(os.environ.get("CC") or "cc", sources)
    model = ctypes.c_void_p()

    def checked(status: int) -> None:
        if status < 0:
            raise EmulatorError(f"The native runtime refused: {runtime.emulator_message(status).decode()}")

    checked(runtime.emulator_load(os.fsencode(folder / WEIGHTS), ctypes.byref(model)))
    try:
        x = np.ascontiguousarray(x)
        columns = runtime.emulator_column_count(model)
        mean, sd = np.empty((2, len(x), columns), x.dtype)
        predict = {"float64": runtime.emulator_predict, "float32": runtime.emulator_predict_float}[x.dtype.name]
        checked(predict(model, ctypes.c_size_t(len(x)), x.shape[1], x.ctypes, columns, mean.ctypes, sd.ctypes, None))
    finally:
        runtime.emulator_free(model)
    return mean, sd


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
    runtime.emulator_message.restype = ctypes.c_char_p
    return runtime


def header(checksum: int, length: int, format: int = 1) -> bytes:
    return SIGNATURE + struct.pack("<IIQ", format, checksum, length)


def write_weights(emulator: Emulator, path: Path) -> None:
    with path.open("wb") as file:
        file.write(header(0, 0))
        out = _Writer(file)
        _inputs(out, emulator)
        if emulator.parts:
            _combined(out, emulator)
        else:
            _fitted(out, emulator)
        file.seek(0)
        file.write(header(out.checksum, out.length, out.format))


class _Writer:
    def __init__(self, file: BinaryIO):
        self.file, self.checksum, self.length, self.format = file, 0, 0, 1

    def _put(self, values: ArrayLike, dtype: str) -> None:
        data = np.ascontiguousarray(np.asarray(values), dtype).ravel().data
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


def _combined(out: _Writer, emulator: Emulator) -> None:
    """Its fitted sources, its outputs as some of theirs, and then where each part's inputs and columns lie."""
    out.format, parts = FORMAT, fitted_parts(emulator)
    # Parts that use the same outputs, as the PFTs of one field do, share a source. The rest cost only their own.
    keys = [(part.emulator, tuple(_outputs_at(part.emulator, part.own))) for part in parts]
    sources = list(dict.fromkeys(keys))
    out.whole(0, len(sources))
    for source, names in sources:
        _inputs(out, source)
        _fitted(out, source.underived, names)
    out.whole(len(emulator.outputs))
    for name in emulator.outputs:
        i = next(i for i, (_, names) in enumerate(sources) if name in names)
        cells = emulator.fields[name].cells if name in emulator.fields else [0]
        out.whole(i, sources[i][0].outputs.index(name), len(cells))
        out.indices(cells)
    out.whole(len(parts))
    for part, key in zip(parts, keys, strict=True):
        places = np.zeros(part.emulator.layout.size - len(part.emulator.derived), dtype=int)
        places[part.own] = np.add(part.columns, 1)
        out.whole(sources.index(key))
        out.indices(part.inputs)
        out.indices(places)


def _outputs_at(emulator: Emulator, columns: list[int]) -> list[str]:
    chosen = np.isin(np.arange(emulator.layout.size), columns)
    return [name for name, part in emulator.layout.slices.items() if chosen[part].any()]


def _fitted(out: _Writer, emulator: Emulator, outputs: Sequence[str] | None = None) -> None:
    """With `outputs`, only those need be right."""
    scaled, budgeted = emulator.unbudgeted.reduced.predictor, emulator.budgeted
    assert isinstance(scaled, Scaled)
    needed = torch.zeros_like(scaled.scale, dtype=torch.bool)
    for name, (_, values) in reduced_columns(emulator.outputs, emulator.bases).items():
        needed[values] = outputs is None or name in outputs
    if budgeted:
        needed[budgeted.projection.used] = bool(needed[budgeted.projection.used].any())
    _scales(out, scaled)
    out.array(scaled.inputs.centre)
    out.array(scaled.inputs.gain)
    out.whole(len(scaled.centre))
    out.array(scaled.centre)
    out.array(scaled.scale)
    nodes, weights = hermite_rule()
    out.whole(len(nodes))
    out.array(nodes)
    out.array(weights)
    _outputs(out, emulator)
    if budgeted:
        _budgets(out, budgeted)
    _part(out, scaled.inner, len(scaled.inputs.owners), needed & (scaled.scale > 0))


def _budgets(out: _Writer, budgeted: Budgeted) -> None:
    own, count, out.format = budgeted.projection, len(budgeted.factor), FORMAT
    out.whole(_BUDGETS_MARK, count, len(own.inputs), len(own.clips))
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


def _scales(out: _Writer, scaled: Scaled) -> None:
    """Each input's scale; then for each with categories, their names and those that its one-hot columns mark."""
    out.indices([_SCALES.index("category" if parameter.categories else parameter.scale) for parameter in scaled.space])
    for name, categories in scaled.space.categories.items():
        out.format, marked = FORMAT, scaled.inputs.codes[scaled.inputs.owners == scaled.space.names.index(name)]
        out.whole(len(categories))
        for category in categories:
            out.text(category)
        out.whole(len(marked))
        out.indices(marked)


def _outputs(out: _Writer, emulator: Emulator) -> None:
    """The predictor's values are the scalars, and then each field's scores."""
    fields = emulator.predictor.parts if isinstance(emulator.predictor, Expanded) else {}
    scalars = count()
    out.whole(len(emulator.specs))
    for spec in emulator.specs:
        out.text(spec.name)
        out.text(spec.units)
        out.number(*spec.bounds)
        out.whole(_TRANSFORMS.index(spec.transform))
        out.number(*spec.frame)
        if spec.name not in fields:
            out.whole(next(scalars), 0)
            continue
        basis, scores = fields[spec.name]
        field = emulator.fields[spec.name]
        out.whole(scores.start, field.grid.ndim)
        out.indices(field.grid.shape)
        out.whole(len(field), len(basis.loadings))
        out.indices(field.cells)
        out.layer(basis.loadings, basis.centre)
        out.layer(basis.squares, basis.residual)


def _part(out: _Writer, part: Predictor, inputs: int, needed: Tensor) -> None:
    """`needed` marks the outputs whose values count. The others may be given as 0."""
    zeros = torch.zeros(inputs + 1, len(needed), dtype=torch.float64)
    match part:
        case _ if isinstance(part, Constant) or not needed.any():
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
            out.whole(_PARTS.index("blend"), len(part.parts))
            out.array(part.weights)
            out.array(part.factor)
            for member, shares in zip(part.parts.values(), part.weights, strict=True):
                assert isinstance(member, Predictor)
                _part(out, member, inputs, needed & (shares > 0))
        case _:
            raise EmulatorError(f"The native runtime cannot run a {type(part).__name__}.")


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
