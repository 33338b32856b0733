"""The entry point of the `jaxrec` command and of `python -m jaxrec.main`."""

import sys
from collections.abc import Sequence

from jaxrec.cli.parser import parse_arguments
from jaxrec.cli.process import configure_process
from jaxrec.common.errors import JaxrecError, translate_system_errors


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command.

    Args:
        argv: The arguments after the program's name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 after an error and 130 after an interrupt.
    """
    configure_process()
    try:
        with translate_system_errors():
            args = parse_arguments(sys.argv[1:] if argv is None else argv)
            args.run_command(args)
    except (JaxrecError, OSError) as error:
        print(f"jaxrec: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxrec: interrupted. Run the same command again to resume.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
