"""The `emulators` command. It imports nothing heavy until it knows what to do."""

import sys

HELP = """\
Fast, checked emulators of land-surface and climate simulators.

usage: emulators COMMAND [KEY=VALUE ...]

  demo       run the whole job on a built-in teaching model, and write a report
  train      fit and validate an emulator:
               data.path=runs.csv 'data.inputs=[a,b]' 'data.outputs=[y]' checkpoint=y.safetensors
             or a packaged study: study=jules, study=lpj_guess, or the synthetic study=forest_carbon
  evaluate   test, history-match, explain and report:
               checkpoint=y.safetensors observations=obs.csv out=results
  predict    predict at the rows of a table, or on a grid (with out=FILE.nc):
               checkpoint=y.safetensors data.path=rows.csv out=predictions.csv
  design     choose parameter sets, and write a run folder for each:
               space=parameters.csv n=200 namelist=jules/ out=design
  wave       carry a study folder through successive waves:
               step=start, then propose, record, match, status or report; folder=study
  inspect    describe a checkpoint without loading its model:
               checkpoint=y.safetensors

`emulators COMMAND --help` lists a command's keys, and `emulators --version` gives the version.
"""
COMMANDS = (
    "demo", "train", "evaluate", "predict", "inspect", "design", "wave", "collect", "importance", "screen", "optimise",
    "calibrate", "constrain", "export", "compare",
)  # fmt: skip


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "help"):
        print(HELP, end="")
    elif command == "--version":
        from importlib.metadata import version

        print(version("land-emulators"))
    elif command in COMMANDS:
        from emulators.workflows.launch import launch

        launch(*(("train", ["study=demo", *rest]) if command == "demo" else (command, rest)))
    else:
        from emulators.errors import unknown

        sys.exit(unknown("command", command, COMMANDS))
