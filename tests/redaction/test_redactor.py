"""What is hidden, and what is left readable."""

import base64
import html
import json
import random
import textwrap
import urllib.parse

import pytest
from flytekit import configuration
from flytekit.core.context_manager import SecretsManager

from flytekitplugins.multigpu.protocol.failure import Failure, shorten
from flytekitplugins.multigpu.redaction import current_redactor, redactor
from flytekitplugins.multigpu.redaction.redactor import Redactor
from flytekitplugins.multigpu.redaction.sources import secret_values

TOKEN = "hf_" + base64.urlsafe_b64encode(random.Random(0).randbytes(30)).decode()
BODY = textwrap.wrap(base64.b64encode(random.Random(1).randbytes(300)).decode(), 64)
PEM = "\n".join(["-----BEGIN PRIVATE KEY-----", *BODY, "-----END PRIVATE KEY-----"])
SPELLINGS = {
    "plain": str,
    "repr": repr,
    "bytes": lambda text: repr(text.encode()),
    "json": json.dumps,
    "json in repr": lambda text: repr(json.dumps({"key": text})),
    "html": html.escape,
    "url": urllib.parse.quote,
    "form": urllib.parse.quote_plus,
}


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(redactor, "_seen", set())
    yield
    redactor._look_for_secrets.cache_clear()


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("secret", ["Zq'x\"<é> /&\\Wv", "Zq&/ Wv", "Zq3456789\nabcdefgWv"])
def test_every_spelling_is_hidden(secret, spell):
    shown = Redactor([secret]).hide(f"before {spell(secret)} after")
    assert "Zq" not in shown and "Wv" not in shown and "***" in shown
    assert shown.startswith("before ") and shown.endswith(" after")


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_a_basic_header_is_hidden(user):
    header = base64.b64encode(f"{user}:{TOKEN}".encode()).decode()
    assert len(Redactor([TOKEN]).hide(header)) < 14


def test_what_others_have_cut_or_wrapped_is_hidden():
    text = f"{TOKEN[:14]}... | {TOKEN[14:29]} |\n{TOKEN[29:]}"
    assert Redactor([TOKEN]).hide(text) == "***... | *** |\n***"


def test_our_own_cuts_leave_no_part(monkeypatch):
    monkeypatch.setenv("_FSEC_HUB_TOKEN", "ZYXWVUTSRQPONM")
    for before in range(200):
        shown = shorten("." * before + "ZYXWVUTSRQPONM" + "." * (200 - before), 100)
        assert shown == shown.lower() and "characters cut" in shown


def test_a_key_file_loses_its_key_and_keeps_its_common_words():
    endpoint = "https://oauth2.example.com/token"
    hide = Redactor([json.dumps({"type": "service_account", "private_key": PEM, "token_uri": endpoint}, indent=1)]).hide
    for text in (PEM, repr(PEM), " ".join(PEM.split()), "\n".join(BODY[3:])):
        assert not [line for line in BODY if line[:8] in hide(text)]
    assert hide(error := f"service_account cannot reach {endpoint}") == error


@pytest.mark.parametrize(
    "secret", ["postgresql://app:p%40ssw0rd@db.internal/runs", "Host=db.internal;Password=p@ssw0rd"]
)
def test_a_connection_string_loses_its_password_and_keeps_its_host(secret):
    assert Redactor([secret]).hide("db.internal refused p@ssw0rd") == "db.internal refused ***"


def test_short_and_harmless_values_garble_nothing():
    hide = Redactor(["1", "abc", "true", "False", "****", "8080"]).hide
    assert hide(error := "rank 1 raised abc: true is not False at 0x180800") == error
    assert hide("the PIN is 8080.") == "the PIN is ***."


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "PGPASSWORD",
        "DB_PASS",
        "MYSQL_PWD",
        "WANDB_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "OPENAI_KEY",
        "GITHUB_PAT",
        "AZURE_STORAGE_CONNECTION_STRING",
        "AZURE_STORAGE_ACCOUNT_KEY",
        "SECRET_KEY_BASE",
        "hub_token",
        "apiKey",
        "_FSEC_ANY_NAME",
    ],
)
def test_variables_that_hold_credentials(name):
    assert TOKEN in secret_values({name: f"{TOKEN}\n"})


def test_variables_that_hold_none():
    harmless = {
        "TOKENIZERS_PARALLELISM": "false",
        "TOKENIZER": "bert-base-uncased",
        "MAX_TOKENS": "1000000",
        "TOKEN_BUDGET": "1000000",
        "EOS_TOKEN": "<|endoftext|>",
        "PWD": "/no/such/place",
        "SORT_KEY": "validation_accuracy",
        "TOKEN_URL": "https://login.example.com",
        "HF_TOKEN_PATH": "/no/such/token",
        "SECRET_NAME": "training",
        "AWS_ACCESS_KEY_ID": "minioadmin",
        "FLYTE_SECRETS_HOST": "localhost",
        "FLYTE_SECRETS_ENV_PREFIX": "_FSEC_",
        "REPOSITORY": "ssh://git@example.com/models",
    }
    assert secret_values(harmless) == secret_values({})


def test_files_and_urls_that_variables_point_at(tmp_path):
    (tmp_path / "key").write_text(PEM)
    environ = {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key"), "PIP_INDEX_URL": "https://me:hunter2@index/"}
    assert secret_values(environ) - secret_values({}) == {PEM, "hunter2"}


@pytest.mark.parametrize("set_by", ["variables", "flytekit.config"])
def test_secrets_are_found_where_flytekit_finds_them(tmp_path, monkeypatch, set_by):
    monkeypatch.setattr(configuration, "get_config_file", configuration.get_config_file.__wrapped__)  # It is cached.
    monkeypatch.chdir(tmp_path)
    if set_by == "variables":
        monkeypatch.setenv("FLYTE_SECRETS_ENV_PREFIX", "OURS_")
        monkeypatch.setenv("FLYTE_SECRETS_DEFAULT_DIR", str(tmp_path / "mounted"))
    else:
        (tmp_path / set_by).write_text(f"[secrets]\nenv_prefix=OURS_\ndefault_dir={tmp_path / 'mounted'}\n")
    monkeypatch.setenv("OURS_GROUP_ONE", "in a variable")
    (version := tmp_path / "mounted" / "group" / "v2").mkdir(parents=True)
    (tmp_path / "data").write_text("in a file\n")
    (version / "two").symlink_to(tmp_path / "data")
    values = SecretsManager().get("group", "one"), SecretsManager().get("group", "two", "v2")
    assert current_redactor().hide(repr(values)) == "('***', '***')"


def test_a_failure_holds_no_secret_even_after_rotation(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    current_redactor()
    monkeypatch.setenv("HF_TOKEN", "the-next-one")
    failure = Failure("Code", TOKEN, TOKEN, TOKEN, TOKEN).noting(TOKEN).with_output_tail(TOKEN)
    assert TOKEN not in repr(failure) and failure.text().count("***") == 6
