"""Runs the examples of each manual page in order, on tiny inputs, and checks the pages' links.

A command needs no registration here: any `cpc-audio` command or `python recipes/...` script runs,
and one that accepts `--steps` trains for two steps. tests/manual.py creates the input files.
"""

import itertools
import re
import runpy
import shlex
import sys
import textwrap

import pytest
from conftest import ROOT
from manual import DOWNLOADED_INPUTS, create_inputs
from workload import shrink_everything

import cpc_audio
from cpc_audio.cli import COMMANDS, build_parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PLACEHOLDERS = {"AUDIO": "recordings", "FEATURES": "features", "ALIGNMENTS": "alignments"}
CODE_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


def parse_examples(page):
    """Yield each Python block as a string, and each shell command as a list of tokens."""
    for _, language, block in CODE_BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            yield textwrap.dedent(block)
        elif language in ("bash", "sh"):
            for line in block.replace("\\\n", " ").splitlines():
                if tokens := shlex.split(line, comments=True):
                    yield [PLACEHOLDERS.get(token, token) for token in tokens]


def is_runnable(example):
    """Return false for a command that installs, benchmarks or launches several processes."""
    if isinstance(example, str) or example[0] == "cpc-audio":
        return True
    return example[0] == "python" and example[1].startswith("recipes/")


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def limit_to_two_steps(tokens):
    budget = {index for index, token in enumerate(tokens) if token in ("--steps", "--minutes")}
    rest = [token for index, token in enumerate(tokens) if not {index, index - 1} & budget]
    return [*rest, "--steps", "2"]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a directory with the corpora present, and shrink the networks of all presets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "recipes")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("requests.Session.send", lambda _, request, **__: pytest.fail(request.url))
    shrink_everything(monkeypatch)
    create_inputs(DOWNLOADED_INPUTS)


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Return a function that runs a recipe as `__main__`, and returns its stdout."""

    def run(tokens):
        monkeypatch.setattr(sys, "argv", tokens)
        capsys.readouterr()
        try:
            runpy.run_path(str(ROOT / tokens[0]), run_name="__main__")
        except SystemExit as exit_request:
            assert not exit_request.code, (tokens, capsys.readouterr().err)
        return capsys.readouterr().out

    return run


@parametrize_pages([page for page in PAGES if any(map(is_runnable, parse_examples(page)))])
def test_examples_run(page, example_directory, cli, run_script):
    namespace = {}
    for example in filter(is_runnable, parse_examples(page)):
        if isinstance(example, str):
            create_inputs(re.findall(r'"(.*?)"', example))
            exec(example, namespace)
            continue
        program, *tokens = example
        create_inputs(value for flag, value in itertools.pairwise(tokens) if flag != "--out")
        if program == "cpc-audio":
            build_parser().parse_args(tokens)  # with the budget that the page states
            is_training = "--minutes" in cli(tokens[0], "--help").out
            result = cli(*(limit_to_two_steps(tokens) if is_training else tokens))
            assert result.status == 0 and result.out, (example, result.err)
        else:
            help_text = run_script([tokens[0], "--help"])
            is_training = re.search(r"--steps\b(?!-)", help_text)
            tokens += ["--samples", "100"] if "--samples " in help_text else []
            run_script(limit_to_two_steps(tokens) if is_training else tokens)


def test_commands_that_cannot_run_here_name_existing_scripts_flags_and_targets():
    commands = [item for page in PAGES for item in parse_examples(page) if not is_runnable(item)]
    make_targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert commands
    for tokens in commands:
        assert all((ROOT / token).exists() for token in tokens if token.endswith(".py")), tokens
        if tokens[0] == "make":
            assert tokens[1] in make_targets
        elif ("-m", "cpc_audio") in itertools.pairwise(tokens):  # torchrun -m cpc_audio train ...
            build_parser().parse_args(tokens[tokens.index("cpc_audio") + 1 :])


@parametrize_pages(PAGES)
def test_links_resolve_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("index", ["README.md", "zensical.toml"])
def test_readme_and_site_navigation_list_every_page(index):
    text = (ROOT / index).read_text("utf-8")
    paths = [page.relative_to(ROOT / "docs").as_posix() for page in PAGES[1:]]
    assert [path for path in paths if path not in text] == []


def test_reference_pages_list_every_command_and_export():
    for page, names in ("cli.md", COMMANDS), ("api.md", cpc_audio.__all__):
        text = (ROOT / "docs/reference" / page).read_text("utf-8")
        assert set(names) - set(re.findall(r"`(?:with cpc_audio\.)?([\w-]+)[`(]", text)) == set()


def test_migration_guide_maps_to_existing_flags(cli):
    help_text = "".join(cli(name, "--help").out for name in COMMANDS)
    guide = (ROOT / "docs/guides/cpc_audio.md").read_text("utf-8")
    replacements = "".join(re.findall(r"^\| `--.*?\|(.*)", guide, re.MULTILINE))
    assert replacements
    assert set(re.findall(r"--[\w-]+", replacements)) <= set(re.findall(r"--[\w-]+", help_text))
