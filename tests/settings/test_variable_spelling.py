import pytest

from flytekitplugins.multigpu import variables
from flytekitplugins.multigpu.bundle import settings as bundle
from flytekitplugins.multigpu.settings import platform, values
from flytekitplugins.multigpu.settings.job import JobRequest

GIVEN = {
    "TIMEOUT_HANG": "2m",
    "MAX_RESTARTS": "7",
    "REPORT_ONLY": "yes",
    "START_METHOD": "spawn",
    "CHECK_TIMEOUT": "9",
    "LOG_DIR": "/My logs",
    "SKIP_CHECKS": "disk, gpu-*",
    "HEALTH_CHECKS": "site:check",
    "FORCE_REPORT_ONLY": "0",
    "CACHE_DIR": "/cache",
    "CACHE_MAX_SIZE": "2Gi",
    "BUNDLE_MAX_SIZE": "5M",
    "BUNDLE_MAX_ENTRIES": "5",
    "BUNDLE_ATTEMPTS": "2",
    "GUARD": "1",
}


def read(given):
    environ = {platform.PREFIX + name: text for name, text in given.items()}
    assert variables.problems(environ) == []
    return platform.resolve(JobRequest("torch"), environ), bundle.BundleSettings.from_environ(environ)


@pytest.mark.parametrize("form", [" {} ", '"{}"', "'{}'", ' " {} "\r\n', "\"'{}'\"", "\u00a0{}\t"])
def test_quotes_and_spaces_change_no_variable(form):
    assert read({name: form.format(text) for name, text in GIVEN.items()}) == read(GIVEN) != read({})
    assert read(dict.fromkeys(GIVEN, form.format(""))) == read({})


def test_quotes_that_do_not_surround_a_value():
    assert values.unquoted("/the users'") == "/the users'"
    assert values.parse_names(values.unquoted("'disk', 'nvlink'")) == ("disk", "nvlink")


def test_the_platform_cannot_make_a_plain_function_run_twice():
    environ = {"FLYTE_MULTIGPU_MAX_RESTARTS": "2"}
    assert platform.resolve(JobRequest("single"), environ).max_restarts == 0
    assert platform.resolve(JobRequest("single", max_restarts=1), environ).max_restarts == 1
