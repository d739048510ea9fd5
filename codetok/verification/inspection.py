"""The diagnostics from a set of checks, and lists of what was and wasn't compared."""

from dataclasses import dataclass, field

from codetok.diagnostics import Diagnostic, create_diagnostic


@dataclass
class Inspection:
    diagnostics: list[Diagnostic] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)

    def add_diagnostic(self, code: str, description: str, fix: str | None = None) -> None:
        self.diagnostics.append(create_diagnostic(code, description, fix))

    def record_skipped_check(self, check_name: str, reason: str, fix: str) -> None:
        """Record a warning for a check that should have run but couldn't."""
        self.not_compared.append(check_name)
        self.add_diagnostic("not-checked", f"Not compared: {check_name}, because {reason}.", fix)
