"""Checks that a model builds with these options, and saves both to a .hybrid file. A key encrypts it."""

import argparse

from attrs import asdict

from hybrid.builder import HybridModelBuilder
from hybrid.cli.common import add_model, add_options, options_of, print_json, say
from hybrid.model import Variant
from hybrid.options import DEFINITIONS, LIMITS
from hybrid.packed.api import save
from hybrid.packed.keys import from_file
from hybrid.packed.sources import read_model

HELP = "build a model into a .hybrid file"


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser, builds=False)
    parser.add_argument("-o", "--output", required=True, metavar="OUT.hybrid", help="the file to write")
    parser.add_argument("--model_key_file", "--model-key-file", metavar="FILE", help="the key of MODEL")
    parser.add_argument("--decrypt", action="store_true", help="write an encrypted MODEL without a key")
    add_options(parser, DEFINITIONS.keys() - {"threads", "max_run_bytes", "executor", *LIMITS})


def main(args: argparse.Namespace) -> None:
    given = options_of(args)
    key = given.pop("key", None)
    given["key"] = None if args.model_key_file is None else from_file(args.model_key_file)
    graph, options = read_model(args.model, **given)
    # The compile cache would keep a plain copy of a model that is to be encrypted.
    model = HybridModelBuilder.of(graph, options.with_ops_of(graph), Variant()).build()
    saved = save(model, args.output, key=key, decrypt=args.decrypt)
    if args.json:
        print_json(asdict(saved) | {"options": options.saved()})
    else:
        say(
            *(f"input {spec}" for spec in model.inputs.values() if not spec.has_default),
            *(f"output {name}: {type_}" for name, type_ in model.outputs.items()),
            f"wrote {args.output}: {saved.file_bytes:,} bytes{', encrypted' * (key is not None)}",
        )
