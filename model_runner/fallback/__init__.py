"""The slow path: any other causal model, run by transformers one sequence at a time."""
