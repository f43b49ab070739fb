"""Tests of the generated code itself."""
