"""Python's keywords and their types, and the command line's flags, against the tables of api/."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import get_args, get_origin, get_type_hints

import pytest
from lanner import LLM, Options
from packaging_support import run

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
JSON_TYPES |= {os.PathLike: "string", Sequence: "array", Mapping: "object", type: "object"}


@pytest.fixture(scope="module")
def tables(bin_dir):
    printed = json.loads(run(bin_dir / "tables_driver"))
    return {
        table: {name: set(types) for name, types in rows.items()} for table, rows in printed.items()
    }


def json_types(hint):
    members = get_args(hint) if isinstance(hint, UnionType) else [hint]
    return {JSON_TYPES[get_origin(each) or each] for each in members if each is not type(None)}


def keywords(typed, *others):
    hints = get_type_hints(typed)
    return {name: json_types(hint) for name, hint in hints.items() if name not in others}


def test_the_keywords_of_llm_are_the_options(tables):
    assert keywords(LLM.__init__, "model", "prefix_cache", "return") == tables["options"]


def test_the_keywords_of_a_request_are_the_fields(tables):
    inputs = {"prompt": {"string", "array"}, "messages": {"array"}}
    assert keywords(Options, "images", "adapter") | inputs == tables["fields"]


@pytest.mark.parametrize("command", ["run", "serve", "embed", "bench", "eval", "inspect"])
def test_each_option_is_a_flag(tables, lanner, command):
    listed = run(lanner, command, "--help").split("LOADING:")[1].split("\n\n")[0]
    flags = re.findall(r"^ {1,12}--([\w-]+)", listed, re.MULTILINE)
    assert flags == [name.replace("_", "-") for name in tables["options"]]
