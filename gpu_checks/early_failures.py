"""A pytest plugin that prints each failure at once. pytest's own summary is lost if time runs out."""

import os
import sys

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _show(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    _show(report)


def _show(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:  # the controller hears of it too
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.stdout, flush=True)
