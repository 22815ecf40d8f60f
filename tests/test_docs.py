"""The manual is kept in step with the code."""

import re
from itertools import chain

import pytest
import test_model
from helpers import ROOT

import model
from harness.runs.command import parse_train_args
from harness.settings import cli
from harness.settings.keys import TRAINING
from train import train

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_hacking_pages_mixer_keeps_every_promise(tiny, monkeypatch):
    monkeypatch.setitem(model.MIXERS, "convolution", None)  # so that both are removed afterwards
    monkeypatch.setitem(model.PRESETS, "convnet", None)
    page = (ROOT / "docs/hacking.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), dict(vars(model)))
    test_model.test_future_tokens_change_earlier_logits_by_exactly_nothing("convnet", {})
    test_model.test_cached_decoding_equals_the_parallel_pass("convnet", {}, [7, 1, 1, 31])
    test_model.test_compiled_as_one_graph_equals_eager("convnet", {}, "aot_eager")
    assert train(tiny(arch="convnet", max_iters=40))["val_loss"] < 1


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit):
        parse_train_args(["--help"])
    assert set(re.findall(r"(?m)^  --(\w+)", capsys.readouterr().out)) == set(TRAINING)


def test_the_pages_that_the_source_names_exist():
    folders = [ROOT / name for name in ("config", "harness", "prepare", "tools")]
    for path in chain(ROOT.glob("*.py"), *(folder.rglob("*.py") for folder in folders)):
        for page in re.findall(r"docs/\w+\.md", path.read_text(encoding="utf-8")):
            assert (ROOT / page).exists(), path


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The headings, as GitHub spells them in a link."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_indexes_every_page():
    index = prose(ROOT / "README.md").partition("## Manual")[2]
    assert set(re.findall(r"docs/(\w+\.md)", index)) == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_in_the_manual_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), f"{link}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_files_and_flags_in_the_manual_exist(page):
    text = page.read_text(encoding="utf-8")
    for path in re.findall(r"(?<![\w/])(?:config|harness|prepare|tools|tests)/[\w/]+\.py", text):
        assert (ROOT / path).exists(), path
    programs = r"train\.py|sample\.py|-m prepare|-m tools\.(?:evaluate|export|merge|sweep)"
    commands = re.findall(rf"(?:{programs}) ([^`\n]*)", text.replace("\\\n", ""))
    for flag in re.findall(r"(?<!\S)--(\w+)", " ".join(commands)):
        assert flag in TRAINING or cli.owner_of(flag) or flag in ("help", "vary"), flag
