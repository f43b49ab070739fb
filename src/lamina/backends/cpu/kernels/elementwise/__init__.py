"""Fused elementwise operators, reductions and copies."""
