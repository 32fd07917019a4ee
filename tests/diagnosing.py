"""Diagnosis for tests that have a FindingSet and a checker, but no command."""

import contextlib
from types import SimpleNamespace

from opvet._diagnose.queue import DiagnosisQueue


def diagnose_next(finding_set, checker, seconds):
    run = SimpleNamespace(finding_set=finding_set, reporting=contextlib.nullcontext)
    DiagnosisQueue(run).diagnose_for(checker, seconds)
