"""Runs the steps that the scheduler plans: weights, KV pool, kernels and sampling."""
