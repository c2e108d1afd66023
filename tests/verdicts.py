"""Reading a finding as a user does: which units it names, and on which side."""

import re

_UNIT = r"(?<![\w.−+\[])(m\d+|n?\d+\.\d+) \("


def named(finding, side="supported", at=None):
    """The units that a finding says the answer is `supported` or `opposed` by, at one position if that is given."""
    if at is not None:
        finding = finding.partition(f"At “{at}” (")[2].partition("\nAt “")[0]
    clauses = re.findall(rf"is {side} by (.*?)(?:\. [A-Z]|\.$)", finding, re.MULTILINE)
    return [unit for clause in clauses for unit in re.findall(_UNIT, clause)]


def names_no_unit(run):
    said = [sentence for stage, sentence in run.findings.items() if stage != "samples"]
    return bool(said) and all(
        "no unit is said to do the job" in sentence and not re.search(r"[Hh]eads? \d|MLP m", sentence)
        for sentence in said
    )
