"""The `nnunet-unc` command. Each module parses, calls a workflow and prints; heavy imports wait until then."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence

from nnunet_unc import __version__
from nnunet_unc.cli import (
    apply,
    audit,
    calibrate,
    combine,
    configure,
    correct_bias,
    demo,
    explain,
    export,
    predict,
    report,
    review,
    triage,
)
from nnunet_unc.cli.terminal import showing_log
from nnunet_unc.errors import CasesFailedError, UserError, remedy_for

COMMANDS = {
    "demo": demo,
    "configure": configure,
    "correct-bias": correct_bias,
    "predict": predict,
    "combine": combine,
    "report": report,
    "triage": triage,
    "review": review,
    "export": export,
    "calibrate": calibrate,
    "apply": apply,
    "audit": audit,
    "explain": explain,
}
logger = logging.getLogger(__name__)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands, without importing what they need to run."""
    parser = argparse.ArgumentParser(
        prog="nnunet-unc",
        description="Uncertainty and calibration for nnU-Net. For research use; not a medical device.",
        epilog="Exit status: 0 all done; 1 some cases failed and the others are finished; 2 nothing could start.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--disable_progress_bar", action="store_true", help="show no progress")
        command.add_argument("--verbose", action="store_true", help="say more, and show tracebacks")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default this process's, and return the exit status."""
    try:
        return _run(build_parser().parse_args(argv))
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to finish.", file=sys.stderr)
        return 130


def _run(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name need not be UTF-8
    with showing_log(verbose=arguments.verbose):
        try:
            COMMANDS[arguments.command].run(arguments)
        except (CasesFailedError, UserError, OSError, MemoryError) as error:
            logger.debug("Traceback:", exc_info=True)
            message = " ".join(filter(None, [str(error), remedy_for(error)]))
            print(f"nnunet-unc {arguments.command}: {message}", file=sys.stderr)
            return 1 if isinstance(error, CasesFailedError) else 2
    return 0
