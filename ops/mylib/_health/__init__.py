"""python -m mylib doctor and accept: whether this machine can be trusted, and if not, why."""
