import os

# The suite runs one worker a core. This must be set before numpy or torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from hypothesis import settings

from otafl_hw.startup import tune_process

tune_process()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
