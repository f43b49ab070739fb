"""The examples of training, run as a reader would."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    def run(name, *arguments, status=0):
        command = [sys.executable, EXAMPLES / name, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def accuracy(output):
    return float(re.search(r"accuracy ([\d.]+)%$", output)[1])


def test_images_from_a_folder(run, tmp_path):
    first = run("image_folder.py")
    assert accuracy(first) > 90
    assert (tmp_path / "runs/images/history.png").exists()
    again = run("image_folder.py", "runs/images/shapes")
    assert "epoch" not in again and again.splitlines()[-7:] == first.splitlines()[-7:]


def test_a_custom_layer_with_a_custom_optimiser(run):
    assert accuracy(run("custom_layer.py")) > 95


def test_a_forecaster_from_a_frame(run):
    error, naive = re.search(r"MAE ([\d.]+), against ([\d.]+)", run("forecast.py")).groups()
    assert float(error) < float(naive) / 3


def test_the_forecaster_reads_a_spreadsheets_file(run, tmp_path):
    values = 10.5 + np.arange(700) % 7
    frame = pd.DataFrame({"sales": values}, pd.date_range("2023-01-01", periods=700, name="day"))
    frame = frame.drop(frame.index[100])[::-1]
    frame.to_csv(
        tmp_path / "a.csv", sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-8-sig"
    )
    options = "a.csv", "--lags=7", "--horizon=3", "--decimal=,"
    assert "'30.11.2024' is no time" in run("forecast.py", *options, status=2)
    forecast = run("forecast.py", *options, "--time-format=%d.%m.%Y").splitlines()[-2]
    assert forecast.startswith("sales after 2024-11-30")
    assert np.float64(forecast.split()[-3:]) == pytest.approx([10.5, 11.5, 12.5], abs=0.3)
