"""Runs one command, and turns its outcome into output and an exit code."""

import json
import os
import sys
import warnings
from contextlib import redirect_stdout

from .._formats.spelling import InputError
from . import arguments
from .output import Exit, NoGpu, Report, complain, stdout_console


def main(argv: list[str] | None = None) -> int:
    try:
        options = arguments.parse(argv)
        # A model's own prints go to stderr, so that stdout holds only the result.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            report: Report = options.run(options)
        _show(report, options.json)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:  # the reader has seen enough; keep Python quiet at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.FAILED
    except (ValueError, RuntimeError, OSError) as error:
        complain("error", error)
        if isinstance(error, NoGpu):
            return Exit.NO_GPU
        return Exit.BAD_INPUT if isinstance(error, InputError) else Exit.FAILED
    for message in report.errors:
        complain("error", message)
    return Exit.FAILED if report.errors else Exit.OK


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.data, indent=2), flush=True)
        return
    console = stdout_console()
    for part in report.display:
        console.print(part)
