import re

from codetok.diagnostics import FAILURES, SPECS, create_diagnostic
from tests.support.environment import ROOT


def test_manual_lists_every_diagnostic_code():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("verify.md", "evaluation.md"))
    documented = {code.replace("_", "-") for code in re.findall(r"`([a-z0-9_-]+)`", pages)}
    assert SPECS.keys() - documented == set()


def test_report_form_keeps_the_stored_codes_and_levels():
    for code in SPECS:
        stored = create_diagnostic(code, "Description.").to_report_form()
        assert stored.level == ("defect" if code in FAILURES else "warning")
        assert "-" not in stored.code and stored.tag == f"[{code}]"
        assert stored.description == "Description."
