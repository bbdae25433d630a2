"""The `native` backend: Python functions that are compiled to SIMD code for this processor, and threads to run them."""
