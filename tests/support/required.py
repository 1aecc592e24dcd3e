"""A pytest plugin: a test that skips for want of what KILN_TEST_REQUIRE names fails instead."""

import os
import re

import pytest

# The first that a skip's reason matches is what the test lacks. None is hardware of another kind,
# which no one can require.
NEEDS = [
    (r"NVRTC", "nvrtc"),
    (r"LLVM", "llvm"),
    (r"\b(a|no) GPU\b", "gpu"),
    (r"\b[CG]PUs?\b", None),
    (r"", "peers"),
]


def required():
    return set(filter(None, os.environ.get("KILN_TEST_REQUIRE", "").split(",")))


def pytest_configure():
    for unknown in required() - {need for _, need in NEEDS}:
        raise pytest.UsageError(
            f"KILN_TEST_REQUIRE takes gpu, llvm, nvrtc and peers, but has '{unknown}'"
        )


def fail_if_required(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        need = next(need for pattern, need in NEEDS if re.search(pattern, reason))
        if need in required():
            report.outcome = "failed"
            report.longrepr = f"KILN_TEST_REQUIRE asks for {need}: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_required((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_required((yield))
