"""A package, so that tests/kernels is `tests.kernels` and cannot hide the `kernels` that transformers imports."""
