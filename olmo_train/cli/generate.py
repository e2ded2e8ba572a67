"""Continue a prompt. Only the continuation is printed on stdout."""

import argparse
import sys

from olmo_train.base.errors import UserError, escape_controls, require
from olmo_train.cli import add_checkpoint, whole_number
from olmo_train.cli.export import DTYPES
from olmo_train.cli.prepare import add_template_variables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", required=True)
    add(
        "--chat",
        action="store_true",
        help="treat the prompt as a user's message, and stop at the end of the answer",
    )
    add_template_variables(parser)
    add(
        "--max-new-tokens",
        metavar="N",
        type=whole_number,
        help="default 128, or what the context has room for",
    )
    add("--temperature", metavar="T", type=float, default=1.0, help="0 is greedy (default 1)")
    add("--top-k", metavar="K", type=whole_number, help="sample from the K likeliest tokens")
    add(
        "--top-p",
        metavar="P",
        type=float,
        default=1.0,
        help="sample from the likeliest tokens that add up to P",
    )
    add("--seed", type=whole_number, default=0, help="default 0")
    add("--tokenizer", metavar="NAME", help="for a checkpoint that has none")
    add("--device", default="cpu", help="such as cuda (default cpu)")
    add("--dtype", choices=DTYPES, type=str.lower, default="fp32", help="default fp32")
    add(
        "--compile",
        action="store_true",
        help="compile the decode step, which pays off on long outputs",
    )


def run(args: argparse.Namespace) -> None:
    import torch

    from olmo_train.inference.generator import Generator

    require(
        args.prompt == args.prompt.encode(errors="replace").decode(),
        "--prompt is not UTF-8 text",
    )
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {args.device} is not available: {str(error).splitlines()[0]}") from None
    dtype = getattr(torch, DTYPES[args.dtype])
    generator = Generator.load(
        args.checkpoint,
        tokenizer=args.tokenizer,
        device=args.device,
        dtype=dtype,
        compile=args.compile,
    )
    names = ("chat", "chat_template_kwargs", "temperature", "top_k", "top_p", "seed")
    options = {name: getattr(args, name) for name in names}
    for _, text in generator.stream([args.prompt], args.max_new_tokens, **options):
        # A file gets the exact text.
        sys.stdout.write(escape_controls(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    print()
