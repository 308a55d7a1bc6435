"""Decides what each step computes. Integers only: no tensors, no text, no clock."""
