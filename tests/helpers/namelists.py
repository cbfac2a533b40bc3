"""Synthetic namelists for a Fortran program whose declarations are known, and parameters to set in them."""

import itertools
import random
import re
from dataclasses import dataclass, field

UNSET = -999.0
BOUNDS = {"n": [], "k": [], "tau": [], "a": [(1, 8)], "z": [(0, 5)], "m": [(1, 3), (1, 4)], "c": [(1, 2)] * 3}
BOUNDS |= {"l": [(1, 3)], "o": [], "q": [(1, 3)]}
COMPONENTS = {"x": [], "y": [], "w": [(1, 2)]}
RECORDS = ("o", "q")
GROUPS = ("g", "h")

READER = """
program reader
  type record
    real(8) :: x, y, w(2)
  end type
  integer :: n, unit, status, group
  real(8) :: k, tau, a(8), z(0:5), m(3, 4), c(2, 2, 2), flags(3)
  logical :: l(3), first(3)
  character(40) :: s(2)
  character(999) :: path
  type(record) :: o, q(3)
  namelist /g/ n, k, tau, a, z, m, c, l, o, q, s
  namelist /h/ n, k, tau, a, z, m, c, l, o, q, s
  do
    read (*, '(a)', iostat=status) path
    if (status /= 0) exit
    do group = 1, 2
      ! A logical is unset if it keeps both of its starting values.
      call load(.true.)
      first = l
      call load(.false.)
      flags = merge(merge(1, 0, l), -999, l .eqv. first)
      print '(i0, *(1x, es25.17e3))', status, dble(n), k, tau, a, z, m, c, flags, o, q
      print '(2a)', s
    end do
  end do
contains
  subroutine load(flag)
    logical :: flag
    n = -999; k = n; tau = n; a = n; z = n; m = n; c = n; o = record(k, k, k); q = o; s = ''; l = flag
    open (newunit=unit, file=path)
    if (group == 1) read (unit, nml=g, iostat=status)
    if (group == 2) read (unit, nml=h, iostat=status)
    close (unit)
  end subroutine
end program
"""
STRINGS = ["'a/b ! c'", '"x = 1, &end"', "'it''s k=2 /'", '"$ & #"', "'a(2) = 3*4'", "' &'"]
COMMENTS = ["! k = 9", "! it's a/b", "!a(2) = 1, 2 &end", "! &g k = 7 /"]


def fortran_order(axes):
    return [indices[::-1] for indices in itertools.product(*axes[::-1])]


def cells(variable, axes=None, component=None, inner=None):
    """The storage that a designator covers, in Fortran's order. Each is (variable, indices, component, indices)."""

    def whole(bounds):
        return [range(first, last + 1) for first, last in bounds]

    parts = [(None, ())]
    if variable in RECORDS:
        names = [component] if component else COMPONENTS
        parts = [(name, at) for name in names for at in fortran_order(inner or whole(COMPONENTS[name]))]
    return [(variable, at, *part) for at in fortran_order(axes or whole(BOUNDS[variable])) for part in parts]


STORAGE = [cell for variable in BOUNDS for cell in cells(variable)]
"""What the reader prints, in order."""


@dataclass
class Namelist:
    """With `doubtful`, it also has forms whose meaning may hang on a declaration or on the compiler."""

    rng: random.Random
    doubtful: bool
    pieces: list = field(default_factory=list)
    """The text, with the group and variable of each piece that is a value."""
    variables: dict = field(default_factory=dict)

    def __post_init__(self):
        rng = self.rng
        self.mitgcm = rng.random() < 0.25
        self.newline = rng.choice(["\n", "\n", "\r\n"])
        self.add(rng.choice(["", "Free text, with k = 5 / 2 and a quote's start\n", f"{self.comment()}\n"]))
        for group in rng.sample(GROUPS, 2):
            self.group(group)

    @property
    def text(self):
        return "".join(text for text, _ in self.pieces)

    def for_gfortran(self, text):
        """MITgcm drops the lines that start with #, and turns a bare & into /, before it reads a group."""
        return re.sub(r"(?m)^ &(?=\r?$)", " /", re.sub(r"(?m)^#.*\n", "", text)) if self.mitgcm else text

    def unchanged_but_for(self, variables):
        """A pattern for the text, in which only the values of these (group, variable) are free."""
        value = r"(?:\d+\*)?[-+.\w]+"
        return "".join(f"{value}(?:, {value})*?" if of in variables else re.escape(text) for text, of in self.pieces)

    def add(self, text, of=None):
        self.pieces.append((text.replace("\n", self.newline), of))

    def comment(self):
        comment = self.rng.choice(COMMENTS)
        return f"#{comment[1:]}" if self.mitgcm else f" {comment}"

    def group(self, group):
        rng = self.rng
        sign = "&" if self.mitgcm else rng.choice("&&$")
        self.add(f" {sign}{rng.choice([group, group.upper()])}" + rng.choice(["\n", " ", f"\n{self.comment()}\n"]))
        self.variables[group] = rng.sample([*BOUNDS, "s"], rng.randint(2, 6))
        due = [(variable, None) for variable in self.variables[group] for _ in range(rng.choice([1, 1, 2, 3]))]
        # These show that z starts at 0 and that q has components. Without them, the manual's assumptions would apply.
        due += [pair for pair in (("z", "z(0)"), ("q", "q(3)%y")) if pair[0] in self.variables[group]]
        for variable, target in rng.sample(due, len(due)):
            target, room = (target, 1) if target else self.target(variable)
            self.add(" " + rng.choice([target, target.upper()]) + rng.choice([" = ", "=", " =\n  "]))
            self.values((group, variable), rng.choice([room, rng.randint(1, room)]), target)
            self.add(rng.choice(["\n", ",\n", ", ", " ", ",,\n", f" {COMMENTS[1]}\n", f",\n{self.comment()}\n"]))
        ends = ["\n &\n"] if self.mitgcm else ["/\n", " / k = 3\n", f"\n{sign}end\n", f" {sign}END\n"]
        self.add(rng.choice(ends) + rng.choice(["", "\n", f"{self.comment()}\n"]))

    def subscripts(self, bounds, single=False, open_ends=False):
        """Their text, and the indices along each axis."""
        texts, axes = [], []
        for low, high in bounds:
            first, last = sorted(self.rng.choices(range(low, high + 1), k=2))
            forms = {f"{first}": range(first, first + 1)}
            if not single:
                forms[f"{first}:{last}"] = range(first, last + 1)
                forms[f"{first}:{last}:2"] = range(first, last + 1, 2)
                forms[f"{last}:{first}:-1"] = range(last, first - 1, -1)
            if open_ends:
                forms |= {":": range(low, high + 1), f"{first}:": range(first, high + 1)}
                forms[f":{last}"] = range(low, last + 1)
            texts.append(self.rng.choice(list(forms)))
            axes.append(forms[texts[-1]])
        return f"({','.join(texts)})" if texts else "", axes

    def designator(self, variable, whole, by_position, open_ends):
        """Its text and its cells. Only one of its parts may have several elements."""
        rng = self.rng
        component = None if variable not in RECORDS or by_position else rng.choice(list(COMPONENTS))
        one_record = component == "w" and (not self.doubtful or rng.random() < 0.5)
        outer, axes = self.subscripts(BOUNDS[variable], one_record, open_ends and not one_record)
        if whole and not one_record:
            outer, axes = "", None
        if not component:
            return variable + outer, cells(variable, axes)
        inner, within = self.subscripts(COMPONENTS[component], single=variable == "q" and not one_record)
        return f"{variable}{outer}%{component}{inner}", cells(variable, axes, component, within)

    def target(self, variable):
        """A designator, and how many values may follow it."""
        rng = self.rng
        if variable == "s":
            return rng.choice([("s", 2), ("s(2)", 1), ("s(1)(2:30)", 1)])
        plain = self.doubtful or variable in ("a", "l", "q")
        text, own = self.designator(variable, plain and rng.random() < 0.4, self.doubtful and rng.random() < 0.4, plain)
        if self.doubtful and re.fullmatch(r"[azl]\(\d\)|m\(1,\d\)", text):  # The list may run on.
            return text, len(cells(variable)) - cells(variable).index(own[0])
        return text, len(own)

    def values(self, of, count, target):
        rng, variable = self.rng, of[1]
        separators = [", ", ",", " ", " , ", ",\n  ", "\n  ", f" {COMMENTS[0]}\n  ", f",\n{self.comment()}\n  "]
        if self.doubtful and variable in ("a", "m") and rng.random() < 0.3:
            separators += [f", {COMMENTS[0]}\n  ", "\n  , ", f" {COMMENTS[0]}\n  , "]
            count = (count + 1) // 2  # gfortran may read a null value in each.
        repeats = variable not in RECORDS or "%w" in target  # gfortran takes no repeat across components.
        while count:
            repeat = rng.choice([1, rng.randint(1, count)]) if repeats else 1
            count -= repeat
            if count and rng.random() < 0.2:
                self.add(rng.choice([f"{repeat}*, ", f"{repeat}* ", f"1*{',' * repeat}"]))
                continue
            self.add((f"{repeat}*" if repeat > 1 else "") + self.literal(variable), of)
            if count > 1 and rng.random() < 0.1:
                self.add(rng.choice([",,", ", , "]))
                count -= 1
            elif count:
                self.add(rng.choice(separators))

    def literal(self, variable):
        rng = self.rng
        if variable in ("s", "l"):
            return rng.choice(STRINGS if variable == "s" else [".true.", ".FALSE.", ".T.", ".f."])
        digits = rng.randint(1, 99)
        forms = ["{}.", "-{}.5", ".{}", "{}", "{}.E2", "+{}d-3", "1.{}D0", "{}e-20"]
        return str(digits) if variable == "n" else rng.choice(forms).format(digits)

    def parameters(self, before):
        """Up to three, in different variables. Each is (name, group, its cells that are set, value, multiplies)."""
        rng, chosen = self.rng, []
        pairs = [(group, variable) for group in GROUPS for variable in self.variables[group] if variable != "s"]
        for group, variable in rng.sample(pairs, min(len(pairs), 1 if self.doubtful else 3)):
            for _ in range(20):
                whole, by_position = rng.random() < 0.25, self.doubtful and rng.random() < 0.4
                name, own = self.designator(variable, whole, by_position, open_ends=rng.random() < 0.2)
                given = [cell for cell in own if before[group][cell] != UNSET]
                if given and (given == own or name == variable):
                    differ = len({before[group][cell] for cell in given}) > 1
                    multiplies = variable != "l" and (differ or rng.random() < 0.5)
                    value = {"l": rng.choice([0.0, 1.0]), "n": 3.0}.get(variable, rng.uniform(0.1, 3))
                    shared = all(variable in names for names in self.variables.values())
                    name = f"{group}.{name}" if shared or rng.random() < 0.2 else name
                    chosen.append((name, group, given, value, multiplies))
                    break
        return chosen
