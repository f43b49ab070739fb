"""The checking mode notices each kind of stray access."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")

SCRIPT = """
import numpy as np
from lamina.backends.cpu import Workspace, target
from lamina.backends.cpu.builder import buffers, calls
from lamina.backends.cpu.execute import plan, template
from lamina.ir import Spec

def stray(item, x, spare, y):
    {}

spec, builder = Spec((3,), np.dtype("f")), calls.Builder(target.current(), [], 4)
x, y = (buffers.Strided.over(buffers.Buffer(12, slot), *spec).address for slot in (2, 3))
builder.launch(stray, "", 1, 1, x=x, y=y, spare=buffers.Strided.empty(*spec).address)
table = template.Template(builder.entries, 4, [spec])
print(plan.Plan(table, plan.Preparations(), Workspace())(np.ones(3, "f"))[0][0])
"""
CRASHED = (-signal.SIGSEGV, -getattr(signal, "SIGBUS", 0))


@pytest.mark.parametrize(
    ("body", "codes", "text"),
    [
        ("y[0] = x[2]", (0,), "1.0"),
        ("y[0] = spare[0]", (0,), "nan"),
        ("y[0] = x[3]", CRASHED, ""),
        ("spare[3] = x[0]", CRASHED, ""),
        ("spare[-1] = x[0]", (1,), "before the start of a buffer"),
        ("x[0] = 2.0", (1,), "wrote to an input"),
    ],
)
def test_stray_access(body, codes, text, tmp_path):
    environment = os.environ | {"LAMINA_CHECK": "1", "LAMINA_CACHE_DIR": os.fspath(tmp_path)}
    command = [sys.executable, "-c", SCRIPT.format(body)]
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode in codes
    assert text in run.stdout + run.stderr
