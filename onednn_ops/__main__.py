import argparse
import sys

from ._build import BuildError
from ._cli import bench, build, check, demo, info
from ._runtime.library import UnavailableError


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m onednn_ops")
    commands = parser.add_subparsers(required=True, dest="command")
    for command in info, check, bench, demo, build:
        summary = (command.__doc__ or "").partition("\n")[0]
        name = command.__name__.rpartition(".")[2]
        options = commands.add_parser(name, help=summary, description=summary)
        options.set_defaults(run=command.main)
        if hasattr(command, "add_arguments"):
            command.add_arguments(options)
    arguments = parser.parse_args()
    try:
        return int(arguments.run(arguments))
    except (BuildError, UnavailableError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.exit(_main())
