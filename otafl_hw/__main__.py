"""The `otafl` command's start: what must be set before numpy and torch load."""

import os


def main() -> None:
    # Idle maths threads spin by default. On a busy machine that multiplies the processor time of a small model.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

    from otafl_hw.cli import app as cli

    cli.main()


if __name__ == "__main__":
    main()
