"""The client that a virtual lab starts: `otafl client`, without the time that the command line takes to load."""

import logging
import sys
from pathlib import Path

from otafl_hw.startup import tune_process


class ErrorFile(logging.Handler):
    """Appends errors to `errors.log` in the client's folder, since a virtual lab's own logs end with the lab."""

    def __init__(self, folder: Path) -> None:
        super().__init__(logging.ERROR)
        self._folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with (self._folder / "errors.log").open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(self.format(record), file=file)


if __name__ == "__main__":
    tune_process()

    from otafl_hw.edge.client.faults import log
    from otafl_hw.edge.client.server import serve
    from otafl_hw.edge.client.settings import read_client_file

    announcement, sys.stdout = sys.stdout, sys.stderr  # nobody reads the pipe later, when users' parts print
    client_file = read_client_file(Path(sys.argv[1]))
    assert client_file.folder is not None
    log.addHandler(ErrorFile(client_file.folder))
    serve(client_file, announcement)
