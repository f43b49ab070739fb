"""The default back end: graphs become plans of vector kernels, compiled by LLVM."""

from lamina.backends.cpu.compiler import compile_graph
from lamina.backends.cpu.execute.workspace import Workspace

__all__ = ["Workspace", "compile_graph"]
