"""Sampling and scoring. On the CPU, nothing here imports torch."""
