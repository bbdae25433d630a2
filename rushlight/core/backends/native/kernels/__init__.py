"""The hot loops. Each kernel does one item of an operation, and sums every output in one fixed order."""
