"""The `emulators` command. It imports nothing heavy until it knows what to do."""

import re
import sys

HELP = """\
Fast, checked emulators of land-surface and climate simulators.

usage: emulators COMMAND [KEY=VALUE ...]

  demo        run the whole job on a built-in teaching model, and write a report
  train       fit and validate an emulator, or run a packaged study such as study=jules
                data.path=runs.csv 'data.inputs=[a,b]' 'data.outputs=[y]' checkpoint=y.safetensors
  evaluate    test, history-match, explain and report
                checkpoint=y.safetensors observations=obs.csv out=results
  predict     predict at the rows of a table, or on a grid (with out=FILE.nc)
                checkpoint=y.safetensors data.path=rows.csv out=predictions.csv
  export      write an emulator for a Fortran, C++, Java or R host
                checkpoint=y.safetensors format=native out=export
  inspect     describe a checkpoint without loading its model
                checkpoint=y.safetensors
  compare     rank the runs of a sweep, and name the best checkpoint

  design      choose parameter sets, and write a run folder for each
                space=parameters.csv n=200 namelist=jules/ out=design
  collect     make an ensemble from one NetCDF file for each run
                'files=runs/{member}/wrfout*' design=design.csv 'variables=[T2]'
  wave        carry a study folder through successive waves
                step=start, then propose, record, match, status or report; folder=study

  importance  rank the parameters by several methods, for every output, place and time
                data.path=runs.csv 'data.inputs=[a,b]' 'data.outputs=[y]'
  rank        rank the parameters straight from one-at-a-time runs, with no emulator
                data.path=runs.csv 'data.inputs=[a,b]' 'data.outputs=[y]'
  screen      find the few parameters that matter, and hold the rest at their defaults
                data.path=runs.csv data.space=parameters.csv 'data.outputs=[y]'
  optimise    find the best parameters of a simulator, from few runs of it
                space=parameters.csv simulator=model.py:run observations=et.nc
  calibrate   find the best parameters through an emulator, with their posterior
                checkpoint=y.safetensors observations=obs.csv
  project     give any output's band, before and after the observations, and ensembles to run
                checkpoint=y.safetensors observations=obs.csv 'outputs=[cVeg]'
  constrain   narrow a projection by an emergent constraint
                table=ensemble.csv x=t_opt y=co2 observed=35.4 observed_sd=0.9

`emulators COMMAND --help` lists a command's keys, and `emulators --version` gives the version.
"""
COMMANDS = tuple(re.findall(r"^  (\w+) ", HELP, re.MULTILINE))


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
