"""The docs' links lead somewhere, and their commands, flags and routes are the product's."""

import re
from pathlib import Path

import click

from nodeagent.api import shapes
from nodeagent.api.server import _STATUS_OF
from nodeagent.model.permissions import Who
from nodeagent.nodeagentctl import cli
from tests.agents.test_permissions import routes_for
from tests.schedule.harness import Cluster

ROOT = Path(__file__).resolve().parents[1]
INDEX = ROOT / "docs/README.md"
DOCS = sorted(INDEX.parent.glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """Those that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands(group=cli, above=()):
    """Each command of nodeagentctl with its words, such as `node drain`."""
    for name in group.list_commands(None):
        command, words = group.commands[name], (*above, name)
        if isinstance(command, click.Group):
            yield from commands(command, words)
        else:
            yield " ".join(words), command


def flags(text):
    return set(re.findall(r"(?<![\w-])(--[a-z][\w-]*|-[a-z](?!\w))", text))


def test_every_relative_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(INDEX)}
    assert [page.name for page in DOCS if page != INDEX and page not in listed] == []


def test_every_command_and_flag_is_in_the_reference():
    reference = (ROOT / "docs/commands.md").read_text()
    named = flags(reference + (ROOT / "docs/job-files.md").read_text())
    missing = []
    for name, command in commands():
        if not command.hidden and not re.search(f"`{name}[ `]", reference):
            missing.append(name)
        for option in command.params:
            if isinstance(option, click.Option) and not (option.hidden or named & {*option.opts}):
                missing.append(f"{name} {option.opts[0]}")
    assert missing == []


def test_every_example_of_nodeagentctl_names_a_command_and_its_flags():
    known = {
        name: {"--help", *(flag for it in command.params for flag in it.opts + it.secondary_opts)}
        for name, command in commands()
    }
    examples = [
        (page.name, words.partition(" -- ")[0])
        for page in PAGES
        for words in re.findall(r"nodeagentctl ([a-z][^`|#;&()\n]*)", page.read_text())
    ]
    assert len(examples) > 100
    wrong = []
    for page, words in examples:
        name = next((name for name in known if f"{words} ".startswith(f"{name} ")), None)
        if name is None or flags(words) - known[name]:
            wrong.append(f"{page}: {words}")
    assert wrong == []


def test_the_reference_has_exactly_the_routes_of_the_api():
    listed = set()
    for cell in re.findall(r"^\| (`[A-Z]+ /v1/.*?) \|", (ROOT / "docs/api.md").read_text(), re.M):
        for short in re.findall("`(.*?)`", cell):
            if " " in short:
                method, path = short.split()
            elif short.startswith("/"):
                path = path.rpartition("/")[0] + short
            else:
                method = short
            listed.add(f"{method} {path}")
    assert listed == {route for who in Who for route in routes_for(who)}


def test_the_reference_gives_each_error_its_status():
    rows = re.findall(r"^\| ([45]\d\d.*?) \| (.*)", (ROOT / "docs/api.md").read_text(), re.M)
    assert {
        code: status
        for code, status in _STATUS_OF.items()
        if not any(str(status) in statuses and f"`{code}`" in codes for statuses, codes in rows)
    } == {}


def test_the_reference_has_every_field_of_a_job():
    cluster = Cluster(1)
    job = shapes.job(cluster.view(cluster.submit()))
    shown = (ROOT / "docs/api.md").read_text().partition("\n## Job\n")[2].split("```")[1]
    assert [field for field in (*job, *job["tasks"][0]) if f'"{field}":' not in shown] == []
