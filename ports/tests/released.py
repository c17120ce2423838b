import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
PATIENCE_SECONDS = 900


def newest(pattern):
    return max((ROOT / "dist").glob(pattern), key=lambda file: file.stat().st_mtime)


class Program:
    def __init__(self, command, variables):
        self.command, self.variables = list(map(str, command)), dict(variables)

    def start(self, *arguments, variables=None, **options):
        line = [*self.command, *map(str, arguments)]
        return subprocess.Popen(line, env=self.variables | (variables or {}), **options)

    def __call__(self, *arguments, stdin=b"", status=0, variables=None, patience=PATIENCE_SECONDS):
        """Its output, or if it is to fail, its errors."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with self.start(*arguments, variables=variables, **pipes) as process:
            try:
                output, errors = process.communicate(stdin, patience)
            finally:
                process.kill()
        assert process.returncode == status, (output + errors)[-4000:].decode(errors="replace")
        return (errors if status else output).decode()

    def answer(self, model, *arguments, **options):
        settings = ["--device", "cpu", "--temperature", 0, "--max-tokens", 48, "--json"]
        return json.loads(self("run", model, *settings, *arguments, **options))
