"""The venv that is made for a cloud's libraries, with real venv and pip, and a wheel of our own."""

import subprocess
import sys
import threading
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent.cloud import libraries
from nodeagent.cloud.account import CloudAccount
from tests.system.cloud.account_laptop import ROOT, failure_of, spec_of


@pytest.fixture
def pin(tmp_path, monkeypatch):
    """Versions 1 and 2 of `sdk` are all that pip can find."""
    for version in "12":
        with zipfile.ZipFile(tmp_path / f"sdk-{version}-py3-none-any.whl", "w") as wheel:
            info = f"sdk-{version}.dist-info"
            wheel.writestr("sdk.py", f"print({version})")
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: sdk\nVersion: {version}"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return lambda requirement: monkeypatch.setitem(libraries.REQUIREMENTS, "aws", (requirement,))


def version_in(python):
    return int(subprocess.check_output([python, "-I", "-m", "sdk"]))


def test_the_extras_are_what_we_would_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for kind, requirements in libraries.REQUIREMENTS.items():
        assert tuple(project["optional-dependencies"][kind]) == requirements


def test_our_own_python_serves_if_it_has_the_libraries(pin, tmp_path):
    pin(f"pytest=={pytest.version_tuple[0]}.*")
    assert libraries.python_for("aws", tmp_path / "kept", pytest.fail) == Path(sys.executable)
    assert not (tmp_path / "kept").exists()


def test_a_python_that_was_put_there_is_used_as_it_is_and_its_lack_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "aws"], check=True)
    with CloudAccount(spec_of("aws", "lab", {}, {}, {}), tmp_path, pytest.fail) as account:
        assert failure_of(account.instances) == (
            "cloud_libraries",
            f"{tmp_path}/aws/bin/python lacks the libraries for aws: No module named 'boto3'.",
        )


@pytest.mark.variant
def test_a_venv_is_made_once_and_again_when_half_made_or_outdated(pin, tmp_path):
    folder, said = tmp_path / "kept", []
    pin("sdk==1")
    with ThreadPoolExecutor(2) as threads:
        both = [threads.submit(libraries.python_for, "aws", folder, said.append) for _ in "ab"]
    [python] = {each.result() for each in both}
    assert version_in(python) == 1 and str(python.parents[1]) in said[0]
    assert libraries.python_for("aws", folder, pytest.fail) == python

    (python.parents[1] / "ready").unlink()
    next(folder.glob("*/lib/*/site-packages/sdk.py")).write_text("")
    assert version_in(libraries.python_for("aws", folder, said.append)) == 1
    pin("sdk==2")
    assert version_in(libraries.python_for("aws", folder, said.append)) == 2


@pytest.mark.variant
def test_pips_failure_is_quoted_and_closing_ends_an_installation(pin, tmp_path):
    pin("sdk==3")
    code, message = failure_of(libraries.python_for, "aws", tmp_path / "kept", print)
    assert code == "cloud_libraries" and "No matching distribution found for sdk==3" in message

    began = threading.Event()
    account = CloudAccount(spec_of("aws", "lab", {}, {}, {}), tmp_path, lambda text: began.set())
    with ThreadPoolExecutor(1) as thread:
        cut = thread.submit(failure_of, account.instances)
        assert began.wait(60)
        account.close()
        assert cut.result()[0] == "cloud_closed"
