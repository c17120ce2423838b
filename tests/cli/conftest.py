import json
import os
import subprocess

import pytest


class Cli:
    def __init__(self, program):
        self.program = program

    def __call__(self, *arguments, stdin=b"", status=0, env=None):
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            timeout=600,
            env=os.environ | (env or {}),
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode(errors="replace")
        assert done.returncode == status, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def error(self, *arguments, status=1, **options):
        """The one message of a command that must fail."""
        done = self(*arguments, status=status, **options)
        assert done.stdout == ""
        assert done.stderr.count("error: ") == 1, done.stderr
        return done.stderr


@pytest.fixture(scope="session")
def cli(lanner):
    return Cli(lanner)
