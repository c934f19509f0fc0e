"""A pytest plug-in for a machine where nothing can be installed: `-p tests.missing_packages`.

A file or a test that fails for want of a package is skipped, with that package's name. Without the plug-in it fails, so
that CI cannot lose tests unnoticed.
"""

import importlib.util

import pytest


def missing_package(error):
    """The package whose absence led to this error, if one did."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            if importlib.util.find_spec(package) is None:
                return package
        error = error.__cause__ or error.__context__
    return None


def skip_if_missing(report, call, path):
    if report.failed and call.excinfo and (package := missing_package(call.excinfo.value)):
        report.outcome = "skipped"
        report.longrepr = (str(path), 0, f"Skipped: needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return skip_if_missing(report, report.call, collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return skip_if_missing((yield), call, item.path)
