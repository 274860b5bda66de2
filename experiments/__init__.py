"""One file a question, each written on the public API alone.

An experiment's docstring is its question. It has `ANSWER` and `RULES` for the report, a dataclass
`Sizes` with a small instance `QUICK`, and the functions `run(sizes)`, `claims(result)` and
`figure(result)`.
"""

NAMES = (
    "condition_number",
    "momentum_gain",
    "tuned_momentum",
    "gradient_noise",
    "scale_invariance",
    "bias_correction",
    "generalization",
    "stability",
)
