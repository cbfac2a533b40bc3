"""Running a command under Hydra, with the user's faults reported as plain messages."""

import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module, resources
from itertools import pairwise
from pathlib import Path

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from emulators.errors import EmulatorError, EmulatorWarning, unknown
from emulators.workflows.config import keys_of, schema_of

STUDY_COMMANDS = {"sea_breeze": "importance", "emergent": "constrain", "flux_sites": "calibrate", "clm5": "calibrate"}
"""The packaged studies that `train` hands to another command."""


def launch(command: str, arguments: Sequence[str], conf: Path | None = None) -> None:
    """Run `command` with configs from `conf`, or else the installed ones. Exits non-zero on a user's fault."""
    conf = conf.resolve() if conf else Path(str(resources.files("emulators.conf")))
    if command == "train":
        command = next((own for name, own in STUDY_COMMANDS.items() if f"study={name}" in arguments), command)
    faults: list[str] = []

    def task(config: DictConfig) -> float | None:
        # Caught here, a fault is printed without Hydra's preamble, and the other jobs of a sweep go on.
        try:
            return import_module(f"emulators.workflows.{command}").run(config)
        except EmulatorError as error:
            faults.append(str(error))
        except OmegaConfBaseException as error:
            faults.append(str(error).splitlines()[0])
        return None

    # Importing torch and Lightning makes millions of objects, and collecting among them takes a second.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal that cannot show "R²" must not end a job.
    argv, show = sys.argv, warnings.showwarning
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", EmulatorWarning)
            warnings.showwarning = lambda message, category, *rest: (
                print(f"Warning: {message}", file=sys.stderr)
                if category is EmulatorWarning
                else show(message, category, *rest)
            )
            _refuse_shadowed(arguments, conf)
            # argparse wants the overrides side by side, wherever the user put the flags.
            words = sorted(map(_as_override, arguments), key=lambda word: "=" in word and word[0] != "-")
            sys.argv = [f"emulators {command}", *words]
            hydra.main(config_path=str(conf), config_name=command, version_base="1.3")(task)()
    except EmulatorError as error:
        sys.exit(str(error))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        sys.exit(_explain(error, command))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        sys.argv = argv
    if faults:
        sys.exit("\n".join(dict.fromkeys(faults)))


def _as_override(argument: str) -> str:
    """Quote values that Hydra's grammar would reject, such as `wave==0` or a path with accents."""
    key, equals, value = argument.partition("=")
    if not equals and argument.endswith(".safetensors"):
        return f"checkpoint={_quoted(argument)}"
    if not equals or key.startswith("-") or (value.startswith(("'", '"', "{")) and key != "data.where"):
        return argument
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        if re.fullmatch(r"\[[^'\"]*\]", value):
            return f"{key}=[{','.join(_quoted(item.strip()) for item in value[1:-1].split(','))}]"
        return f"{key}={_quoted(value)}"
    return argument


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _refuse_shadowed(arguments: Sequence[str], conf: Path) -> None:
    """Hydra would take the packaged file, and say nothing."""
    words = [
        word for argument in arguments for word in (argument.split("=", 1) if argument.startswith("-") else [argument])
    ]
    for flag, folder in pairwise(words):
        if flag in ("--config-dir", "-cd") and Path(folder).resolve() != conf:
            for packaged in conf.rglob("*.yaml"):
                if (own := Path(folder, packaged.relative_to(conf))).exists():
                    raise EmulatorError(f"{own} has the name of a packaged config, so it would be ignored. Rename it.")


def _explain(error: Exception, command: str) -> str:
    text = str(error)
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r}. Write KEY=VALUE, in quotes if it has spaces. Inside a list or dict, "
            """unusual text needs its own quotes: 'data.outputs=["a,b", c]'."""
        )
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return unknown(group, name, error.options)
    if found := re.match(r"Ambiguous value for argument '([^=]*)=(.*)'", text):
        return f"For a list, write '{found[1]}=[{found[2]}]'. To sweep over these values, add -m."
    if found := re.match(r"Could not override '([^']*)'", text):
        keys = [*keys_of(schema_of(command)), *(["study"] if command in ("train", "evaluate") else [])]
        if found[1].startswith("model."):
            return f"This model has no setting {found[1]!r}. `emulators train --help` lists its settings."
        if found[1].startswith("emulators.") and found[1].count(".") > 1:
            return f"The study does not set {found[1]}. If that is spelt as you mean, add it with +{found[1]}=VALUE."
        if found[1].rpartition(".")[0] in keys:
            parent, _, name = found[1].rpartition(".")
            return f"Set {parent} as a whole, as in '{parent}={{{name}:VALUE}}'."
        return unknown("key", found[1], keys)
    return f"{text}: {error.__cause__}" if error.__cause__ else text
