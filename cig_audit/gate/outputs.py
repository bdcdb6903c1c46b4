"""The files in which CI reads a gate's verdict. However the command ends, none of them keeps an earlier one."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cig_audit.storage.store import write_whole
from cig_core.errors import RunError
from reports.gate_files import GateVerdict


@dataclass(frozen=True)
class VerdictFiles:
    junit: Path | None = None
    markdown: Path | None = None
    json: Path | None = None

    @classmethod
    def named_in(cls, arguments: Sequence[str]) -> "VerdictFiles":
        """Finds them in a command line that may be wrong in every other way."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for flag in ("--junit", "--markdown", "--json"):
            parser.add_argument(flag, type=lambda text: Path(text) if text.strip() else None, nargs="?")
        return cls(**vars(parser.parse_known_args(arguments)[0]))

    def write(self, verdict: GateVerdict) -> None:
        """A file that cannot be written keeps no other from being replaced."""
        forms = ((self.junit, verdict.as_junit), (self.markdown, verdict.as_markdown), (self.json, verdict.as_json))
        errors = []
        for path, form in forms:
            try:
                if path:
                    write_whole(path, form())
            except (RunError, ValueError) as error:  # ValueError: a path with no name, such as "."
                errors.append(str(error))
                with suppress(OSError):  # a full disk can still lose the old verdict
                    Path(str(path)).unlink()
        if errors:
            raise RunError("; ".join(errors))
