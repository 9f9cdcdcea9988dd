"""Over-the-air federated learning, in simulation and on radios.

The public names are in `__init__.pyi`. They load on first use, so that the command line and the radio node start
without torch.
"""

import lazy_loader

from otafl_hw.sources import watch_imports

watch_imports()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
