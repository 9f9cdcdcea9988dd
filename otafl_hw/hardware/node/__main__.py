"""A node that ends when its standard input closes, and so never outlives the virtual lab that started it."""

import sys
from pathlib import Path

from otafl_hw.hardware.node.server import serve

if __name__ == "__main__":
    serve(Path(sys.argv[1]), lifeline=sys.stdin.fileno())
