"""Runs in an engine's environment. Prints what is wrong with each command line on its input."""

import argparse
import contextlib
import io
import json
import sys


def vllm():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    command, parser = ServeSubcommand(), FlexibleArgumentParser()
    command.subparser_init(parser.add_subparsers(dest="subparser"))

    def parse(words):
        from vllm.reasoning import ReasoningParserManager
        from vllm.tool_parsers import ToolParserManager

        command.validate(found := parser.parse_args(words))
        assert found.tool_call_parser in (None, *ToolParserManager.list_registered())
        assert (found.reasoning_parser or None) in (None, *ReasoningParserManager.list_registered())

    return parse


def sglang():
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
    return lambda words: parser.parse_args(words[1:])


def problem(parse, words):
    with contextlib.redirect_stderr(said := io.StringIO()):
        try:
            parse(words)
        except (Exception, SystemExit) as error:
            return f"{error!r} {said.getvalue()[-300:]}"
    return None


if __name__ == "__main__":
    parse = {"vllm": vllm, "sglang": sglang}[sys.argv[1]]()
    print(json.dumps([problem(parse, words) for words in json.load(sys.stdin)]))
