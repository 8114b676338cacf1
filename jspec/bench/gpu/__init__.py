"""`python -m jspec.bench.gpu`: a GPU's speed, against its ceilings, other engines and the goals."""
