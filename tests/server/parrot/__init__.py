"""`python -m tests.server.parrot serve MODEL`: the real server and scheduler over a runner whose output is known.

It says the tokens of `logit_bias` in the order given or, with none, those of the prompt, and then starts over.
With $PARROT_SCRIPTS set to a folder, it says the tokens in the file that is named after the request's seed.
Where a grammar forbids its token, it says the lowest one that is allowed.
"""

FAILING_SEED = 31_415_926_535  # the model fails on a request with this seed
