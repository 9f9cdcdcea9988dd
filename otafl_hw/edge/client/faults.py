"""What a client tells its controller about a failure.

An error's text may quote a row, a label or a file's name. So it stays in the client's log, unless it is a
`Refusal` or an `EdgeError`, or the run is audited. Every fault that leaves the host passes `fault_of`.
"""

import logging

from fl.clients import LARGEST
from fl.errors import Diverged, cause
from otafl_hw.edge.messages import ClientFault, EdgeError
from phy.errors import InputError

log = logging.getLogger("otafl.client")


class Refusal(InputError):
    """An error that the controller may read: otafl-hw wrote all of its text, and that quotes no data."""


def refusal_for(error: BaseException, step: str, reveal: bool = False) -> Refusal:
    """Log `error`, and return a refusal that says only which `step` failed. With `reveal`, it quotes the error."""
    log.error("%s: %s", step, error, exc_info=None if isinstance(error, InputError) else error)
    if not reveal:
        return Refusal(f"{step}: the client's log says why")
    return Refusal(f"{step}: {cause(error) if isinstance(error, Exception) else repr(error)}")


def fault_of(error: BaseException, step: str, reveal: bool = False) -> ClientFault:
    """The fault to send for any error. step, reveal: as for `refusal_for`."""
    if isinstance(error, EdgeError):
        return error.fault
    if isinstance(error, Diverged):
        log.warning("%s", error)
        return ClientFault(
            kind="diverged", message=f"its model or update is not finite, or exceeds {LARGEST:g}"
        )
    if isinstance(error, Refusal):
        log.warning("%s", error)
    else:
        error = refusal_for(error, step, reveal)
    return EdgeError("refused", str(error)).fault
