"""Writes the rows of bench/compare into docs/performance.md, and plots them."""
