"""Reads checkpoints that are already quantised: FP8, compressed-tensors, AWQ and GPTQ."""
