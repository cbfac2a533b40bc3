"""A study with a choice of scheme, from its design to its next wave, by the commands."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.schemes import SCHEMES

from emulators.cli import main


@pytest.mark.long
def test_the_commands_take_and_give_words(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("space.csv").write_text(
        f"name,lower,upper,default,categories\na,0,1,0.5,\nscheme,,,medlyn,{'|'.join(SCHEMES)}\nb,0,1,0.5,\n"
    )
    Path("obs.csv").write_text("name,value,sd\ny,4.5,0.1\n")
    main(["design", "space=space.csv", "n=60", "out=design", "default_run=true"])
    runs = pd.read_csv("design/design.csv")
    runs["y"] = (4 * runs["a"] + runs["scheme"].map(SCHEMES)).mask((runs["scheme"] == "leuning") & (runs["b"] > 0.3))
    runs.eval("z = y * b").to_csv("runs.csv", index=False)
    analyses = ["observations=obs.csv", "analysis.candidates=20000", "analysis.next_wave=10", "failures.explain=true"]
    analyses += ["sensitivity.methods=[sobol,fast,morris,one_at_a_time]", "shapley.rows=10", "out=out"]
    main(
        [
            "train",
            "data.path=runs.csv",
            "data.space=space.csv",
            "data.outputs=[y,z]",
            "model=gp",
            "checkpoint=y.safetensors",
            *analyses,
        ]
    )
    for name in ("next_wave", "nroy_sample"):
        assert set(pd.read_csv(f"out/{name}.csv")["scheme"]) == {"medlyn", "jarvis"}
    assert set(pd.read_csv("out/sensitivity_curves.csv").query("input == 'scheme'")["value"]) == set(SCHEMES)

    main(["predict", "checkpoint=y.safetensors", "data.path=out/next_wave.csv", "out=predicted.csv"])
    np.testing.assert_allclose(pd.read_csv("predicted.csv")["y_mean"], 4.5, atol=0.4)
    main(["calibrate", "checkpoint=y.safetensors", "observations=obs.csv", "fixed={scheme:jarvis}", "out=calibrated"])
    assert pd.read_csv("calibrated/best.csv")["scheme"].item() == "jarvis"
    capsys.readouterr()
    main(["inspect", "checkpoint=y.safetensors"])
    assert ", ".join(SCHEMES) in capsys.readouterr().out
