"""The node that a virtual lab starts: `otafl node`, without the time that the command line takes to load."""

import sys
from pathlib import Path

from otafl_hw.hardware.node.server import serve
from otafl_hw.hardware.node_file import read_node_file
from otafl_hw.virtual_lab.libraries import libraries_for

if __name__ == "__main__":
    file = read_node_file(Path(sys.argv[1]))
    serve(file, libraries_for(file))
