"""The command line's grammar."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from .._formats import spelling
from .._formats.spelling import InputError
from . import cache, compare, info, warmup

T = TypeVar("T")

_EXIT_CODES = (
    "exit codes: 0 success; 1 a plan failed, a result is wrong, or the cache is damaged or cannot "
    "be written; "
    "2 bad input; 3 warmup found no GPU"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    def parse_flag(text: str) -> T:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_flag


def _batch_sizes(text: str) -> tuple[int, ...]:
    return spelling.parse_sizes(text.split(","))


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="cudnnfuse",
        description="Check a model, build its plans ahead of a job, and look after their cache.",
        epilog=_EXIT_CODES,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"cudnnfuse {info.own_version()}")

    def add_command(
        group: "argparse._SubParsersAction[_Parser]", name: str, purpose: str, run: object
    ) -> argparse.ArgumentParser:
        command = group.add_parser(
            name, help=purpose, description=purpose, epilog=_EXIT_CODES, allow_abbrev=False
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run=run)
        return command

    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    purpose = "build and store the plans of a model or of manifests"
    flags = {
        warmup.run: _add_warmup_arguments(add_command(commands, "warmup", purpose, warmup.run))
    }
    purpose = "measure a model's speed and errors, stock and fused"
    command = add_command(commands, "compare", purpose, compare.run)
    command.add_argument(
        "--with-compile", action="store_true", help="also time torch.compile; needs a GPU"
    )
    for_models = _add_model_arguments(command, "channels_first", takes_several_batches=False)
    flags[compare.run] = ["--with-compile", *for_models]
    actions = commands.add_parser("cache", help="list, verify or clear the cache").add_subparsers(
        required=True, metavar="ACTION"
    )
    add_command(actions, "list", "show every entry", cache.list_entries)
    add_command(actions, "verify", "check every entry", cache.verify)
    add_command(actions, "clear", "remove every entry, tuned choices included", cache.clear)
    add_command(commands, "info", "show versions, the GPU, the cache and the backends", info.run)

    options, extras = parser.parse_known_args(arguments)
    for extra in extras:
        if extra.startswith("-"):
            known = ["--json", *flags.get(options.run, ())]
            raise spelling.unknown("flag", extra.partition("=")[0], known)
    if extras and options.run is not warmup.run:
        parser.error(f"unexpected argument {extras[0]!r}")
    if extras:  # manifests on both sides of a flag
        options.manifests += extras
    return options


def _add_model_arguments(
    command: argparse.ArgumentParser, default_format: str, *, takes_several_batches: bool
) -> list[str]:
    """Returns the flags."""
    add_for_model = command.add_argument_group("models").add_argument
    how_many = "one or several" if takes_several_batches else "samples in a step"
    actions = [
        add_for_model(
            "--model",
            help="torchvision:NAME, timm:NAME or package.module:callable; "
            "the module may lie in the current directory",
        ),
        add_for_model(
            "--batch-size",
            type=_flag_type(_batch_sizes),
            nargs="+" if takes_several_batches else 1,
            action="extend",
            metavar="N",
            help=f"{how_many} (default: {warmup.DEFAULT_BATCH_SIZE})",
        ),
        add_for_model(
            "--input-size",
            type=_flag_type(spelling.parse_sizes),
            metavar="CxHxW",
            help="of one sample (default: 3x224x224)",
        ),
        add_for_model(
            "--dtype",
            type=_flag_type(spelling.parse_dtype),
            help="bf16 (default) or fp16 under autocast, or fp32",
        ),
        add_for_model(
            "--memory-format",
            type=_flag_type(spelling.parse_is_channels_last),
            metavar="FORMAT",
            help=f"channels_last or channels_first (default: {default_format})",
        ),
        add_for_model(
            "--eval", action="store_true", default=None, help="inference: eval mode, forward only"
        ),
    ]
    return [action.option_strings[0] for action in actions]


def _add_warmup_arguments(command: argparse.ArgumentParser) -> list[str]:
    """Returns the flags."""
    add = command.add_argument
    for_models = _add_model_arguments(command, "channels_last", takes_several_batches=True)
    add("manifests", nargs="*", metavar="MANIFEST", help="a path, or a name in plans/")
    actions = [
        add("--dry-run", action="store_true", help="only list the problems; needs no GPU"),
        add("--save", type=Path, metavar="FILE", help="write the problems as a manifest"),
        add("--tune", action="store_true", help="time the candidates and store the fastest"),
        add("--save-tuned", type=Path, metavar="FILE", help="also write --tune's choices as TOML"),
    ]
    return for_models + [action.option_strings[0] for action in actions]
