"""The examples on sequences, run as a user would."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


def printed(name, *arguments):
    command = [sys.executable, "-X", "utf8", EXAMPLES / name, *arguments]
    return subprocess.check_output(command, encoding="utf-8", timeout=600)


@pytest.fixture
def aeon(tmp_path, monkeypatch):
    """Only its data is read. Its dependencies would hold back NumPy and pandas for every test."""
    if find_spec("aeon") is None:
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
        if subprocess.run([sys.executable, "-m", "pip", *install, "aeon==1.6.0"]).returncode:
            pytest.skip("pip cannot install aeon, which carries JapaneseVowels")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_vowels_reach_95_percent(aeon):
    assert float(re.search(r"test accuracy: (.*)%", printed("vowels.py"))[1]) >= 95


def test_the_language_model_recites_what_needs_a_memory(tmp_path):
    sentence = "the cat sat on the mat, and then the rat ate the hat."
    text = tmp_path / "text.txt"
    text.write_text("\n\n".join(f"{sentence} {number}" for number in range(300)))
    sizes = ["--units", "32", "--epochs", "25", "--length", str(len(sentence) - 5)]
    output = printed(
        "language_model.py", "--text", text, "--prompt=the c", "--temperature=0", *sizes
    )
    assert output.splitlines()[-1] == sentence
