"""Every Python process that a test starts imports this file, since its folder is in their `PYTHONPATH`.

Prefect's servers and workers, Ray and vLLM spend a quarter of their start and exit on searching their own modules for
garbage.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
