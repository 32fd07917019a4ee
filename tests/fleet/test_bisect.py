"""Bisecting over releases that the test makes, so that it needs no index."""

import itertools
import math
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

import opvet
from opvet._backends import BackendSpec
from opvet._commands.bisect import bisect
from opvet._diagnose.finding import Releases
from opvet._fleet.bisection import faulty_range
from opvet._fleet.environments import Environments
from opvet._report.saved import load_saved
from opvet._session.session import Settings

FROZEN = Path(__file__).parents[1] / "report" / "frozen"  # its one finding: Neg leaves its input unchanged
FAULTY = """
import onnxruntime
run = onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *args, **kwargs: [-result for result in run(*args, **kwargs)]
"""
DECLINING = """
import onnxruntime
def decline(*args, **kwargs):
    raise NotImplementedError("no such operator")
onnxruntime.InferenceSession.__init__ = decline
"""
PLUG_IN = {"1.0": "", "1.1": DECLINING, "1.2": FAULTY, "1.9": None, "1.10": ""}


def found(results, hint=None):
    """`results` has a letter for each release: f fails, p passes, s is skipped."""
    releases, tried = [Version(str(place)) for place in range(len(results))], []

    def trial(release):
        tried.append(release)
        return {"f": True, "p": False, "s": None}[results[release.major]]

    return faulty_range("x", releases, None if hint is None else Version(str(hint)), trial), tried


def test_both_ends_are_exact_whichever_releases_are_skipped():
    for letters in map("".join, itertools.product("fps", repeat=6)):
        if "p" in letters.strip("ps") or "f" not in letters:
            continue
        first, last = letters.index("f"), letters.rindex("f")
        before, fixed = letters.rfind("p", 0, first), letters.find("p", last)
        ends = (str(before + 1) if before >= 0 else None, str(fixed) if fixed >= 0 else None)
        for hint in (None, first, 2.5):
            releases, tried = found(letters, hint)
            assert releases == Releases("x", str(first), str(last), *ends)
            assert len(tried) == len(set(tried))


def test_few_of_many_releases_are_installed():
    releases, tried = found("s" * 20 + "p" * 20 + "f" * 30 + "p" * 30, 55)
    assert (releases.specifier, len(tried) < 16) == (">=40,<70", True)
    assert found("s" * 100)[0] is None and len(found("s" * 100)[1]) < 8


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A stored run, and releases of a plug-in as the only ones that pip can see."""
    (tmp_path / "wheels").mkdir()
    for release, source in PLUG_IN.items():
        info, needs = f"plug_in-{release}.dist-info", "Requires-Dist: absent\n" * (source is None)
        with zipfile.ZipFile(tmp_path / "wheels" / f"plug_in-{release}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("plug_in.py", source or "")
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: plug-in\nVersion: {release}\n{needs}"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "wheels"}
    for name, value in (settings | {"OPVET_CACHE": tmp_path / "cache"}).items():
        monkeypatch.setenv(name, str(value))
    return shutil.copytree(FROZEN, tmp_path / "run")


def bisected(run, package="plug_in", within="", preloads=("plug_in",)):
    settings = Settings(BackendSpec.parse("onnxruntime", preloads=preloads), out=run.with_name("bisected"))
    return bisect(load_saved(run), package, within, settings)


@pytest.mark.slow
def test_the_range_is_named_past_skipped_releases_and_stored(run):
    report = bisected(run)
    assert report.exit_status == 0
    assert load_saved(run).findings[0].releases == Releases("plug-in", "1.2", "1.2", "1.1", "1.10")
    assert load_saved(report.folder).findings[0].releases.specifier == ">=1.1,<1.10"
    tried = {row["release"]: row for row in report.details["bisected"][0]["tried"]}
    assert [row["result"] for row in tried.values()] == ["passes", "skipped", "fails", "skipped", "passes"]
    assert "unsupported" in tried["1.1"]["reason"] and "does not install" in tried["1.9"]["reason"]

    opvet.replay(run, python=tried["1.2"]["python"], preload="plug_in", out=run.with_name("again"))
    assert load_saved(run.with_name("again")).findings[0].releases.fixed_in == "1.10"

    for wheel in run.with_name("wheels").iterdir():
        wheel.write_text("")  # still listed, but only the cache can supply it
    assert bisected(run, within="==1.2").exit_status == 1
    silent = bisected(run, within="==1.2", preloads=())
    assert (silent.exit_status, silent.findings) == (3, ())


def test_without_a_time_it_ends_at_its_own_limit_and_claims_no_range(run, monkeypatch):
    monkeypatch.setattr("opvet._commands.bisect._SECONDS_EACH", 0.001)
    report = bisected(run)
    assert (report.exit_status, report.state) == (3, "out of time")
    assert load_saved(run).findings[0].releases is None


@pytest.mark.slow
def test_a_release_that_pip_does_not_offer_may_be_an_end_of_the_range(run, monkeypatch):
    marks = {"1.1": 'data-yanked=""', "1.9": 'data-requires-python="&lt;3"'}
    wheels = {release: f"../../wheels/plug_in-{release}-py3-none-any.whl" for release in PLUG_IN}
    wheels |= {"1.0.5": "plug_in-1.0.5%2Bcpu-cp27-cp27m-win32.whl", "1.0.1rc1": "plug-in-1.0.1rc1.tar.gz"}
    links = "".join(f'<a href="{file}" {marks.get(release, "")}>a</a>' for release, file in wheels.items())
    (page := run.with_name("index") / "plug-in").mkdir(parents=True)
    (page / "index.html").write_text(f"<!DOCTYPE html><html><body>{links}</body></html>")
    for name in ("PIP_NO_INDEX", "PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", page.parent.as_uri())
    report = bisected(run)
    assert load_saved(run).findings[0].releases == Releases("plug-in", "1.2", "1.2", "1.0.5", "1.10")
    assert "or in a skipped release from 1.0.5; fixed in 1.10, or in a skipped release" in report.summary[0]
    tried = report.details["bisected"][0]["tried"]
    assert [row["release"] for row in tried if "does not offer" in row["reason"]] == ["1.0.5", "1.1", "1.9"]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["environment", "file"])
def test_pips_settings_for_other_installations_do_not_get_in_the_way(run, monkeypatch, tmp_path, place):
    (tmp_path / "pins").write_text("plug-in==1.0\n")
    (tmp_path / "wheels" / "plug_in-2.0rc1-py3-none-any.whl").touch()
    settings = {"quiet": 3, "pre": 1, "user": 1, "constraint": tmp_path / "pins", "require-hashes": 1}
    settings |= {"target": tmp_path / "elsewhere", "prefix": tmp_path / "elsewhere"}
    if place == "file":
        (tmp_path / "pip.conf").write_text("[global]\n" + "".join(f"{k}={v}\n" for k, v in settings.items()))
        settings = {"config-file": tmp_path / "pip.conf"}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name.upper().replace('-', '_')}", str(value))
    environments = Environments(sys.executable, lambda: math.inf)
    assert environments.releases("plug-in") == (list(map(Version, PLUG_IN)), [])
    python = Path(environments.interpreter("plug-in==1.2"))
    assert [file.read_text() for file in python.parents[1].rglob("plug_in.py")] == [FAULTY]
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("package", "within", "message"),
    [
        ("--index-url=x", "", "no package's name"),
        ("plug-in", "1.0 to 2", "no range of versions"),
        ("other", "", "pip lists no release of other"),
    ],
)
def test_what_names_no_release_is_refused(run, package, within, message):
    with pytest.raises(opvet.UsageError, match=message):
        bisected(run, package, within)
    assert not run.with_name("bisected").exists()
