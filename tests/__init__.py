import os

# Before NumPy loads, or idle BLAS threads spin for a tenth of a second in every client.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "19")
