"""The entry point of the `otafl` command."""

from otafl_hw.startup import tune_process


def main() -> None:
    tune_process()

    from otafl_hw.cli import app as cli

    cli.main()


if __name__ == "__main__":
    main()
