"""The client that a virtual lab starts: `otafl client`, without the time that the command line takes to load."""

import sys
from pathlib import Path

from otafl_hw.startup import tune_process

if __name__ == "__main__":
    tune_process()

    from otafl_hw.edge.client.server import serve
    from otafl_hw.edge.client.settings import read_client_file

    announcement, sys.stdout = sys.stdout, sys.stderr  # nobody reads the pipe later, when users' parts print
    serve(read_client_file(Path(sys.argv[1])), announcement)
