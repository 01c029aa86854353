"""Usage: python3 manuals.py FOLDER

Writes the man pages and shell completions, from the click commands and the commented agent.toml.
"""

import inspect
import re
import sys
import time
from collections.abc import Iterator
from os import environ
from pathlib import Path

import click
from click.shell_completion import get_completion_class

from nodeagent import __version__
from nodeagent.main import cli as daemon
from nodeagent.nodeagentctl import cli as control

_PAGES = {"nodeagent": 8, "nodeagentctl": 1, "agent.toml": 5}
_COMPLETIONS = {"bash": "{}", "zsh": "_{}", "fish": "{}.fish"}

_DAEMON_SECTIONS = {
    "ENVIRONMENT": {
        "NODEAGENT_CONFIG": "The settings file.",
        "NODEAGENT_*": "A setting, by its name in capitals. Flags beat these, which beat the file.",
    },
    "FILES": {
        "/etc/nodeagent/agent.toml": "Settings.",
        "/var/lib/nodeagent": "The cluster key, the ledger, and tasks' logs and results.",
        "/run/nodeagent/agent.sock": "The socket for root and the group nodeagent.",
    },
    "EXIT STATUS": {"0": "Stopped by a signal.", "1": "Failed.", "2": "A bad flag or setting."},
}
_CONTROL_SECTIONS = {
    "ENVIRONMENT": {
        "NODEAGENT_SOCKET": "The agent's socket.",
        "NODEAGENT_SHARED_STORAGE": "With 1, this machine has the hosts' files, though no agent.",
    },
    "EXIT STATUS": {
        "0": "Done. But run, wait and exec exit with the code of the job or command.",
        "1": "Failed.",
        "2": "Wrong usage, or an invalid file.",
        "125": "run, wait or exec failed for a reason of its own.",
    },
}


def escaped(text: str) -> str:
    text = " ".join(text.split()).replace("\\", r"\e").replace("-", r"\-")
    text = re.sub(r"`([^`]+)`", r"\\fB\1\\fR", text).replace("'", r"\(aq")
    return r"\&" + re.sub(r"[^\x00-\x7f]", lambda found: rf"\[u{ord(found[0]):04X}]", text)


def entry(term: str, meaning: str) -> str:
    return f".TP\n\\fB{escaped(term)}\\fR\n{escaped(meaning)}"


def page(name: str, summary: str, body: list[str]) -> str:
    date = time.strftime("%F", time.gmtime(float(environ.get("SOURCE_DATE_EPOCH") or time.time())))
    others = [f"\\fB{other}\\fR({section})" for other, section in _PAGES.items() if other != name]
    lines = [
        f'.TH {name.upper()} {_PAGES[name]} {date} "nodeagent {__version__}"',
        ".nh\n.ad l",
        f".SH NAME\n{name} \\- {summary}",
        *body,
        f".SH SEE ALSO\n{', '.join(others)}, /usr/share/doc/nodeagent/",
    ]
    return "\n".join(lines) + "\n"


def usage(context: click.Context) -> str:
    pieces = " ".join(context.command.collect_usage_pieces(context))
    return f"\\fB{escaped(context.command_path)}\\fR {escaped(pieces)}"


def described(context: click.Context) -> Iterator[str]:
    for paragraph in inspect.cleandoc(context.command.help or "").split("\n\n"):
        # This is click's mark for lines that must not be wrapped.
        if paragraph.startswith("\b"):
            yield "\n".join([".PP\n.nf", *map(escaped, paragraph.splitlines()[1:]), ".fi"])
        elif paragraph:
            yield f".PP\n{escaped(paragraph)}"
    for parameter in context.command.params:
        if record := parameter.get_help_record(context):
            yield entry(*record)


def commands_below(parent: click.Context) -> Iterator[str]:
    if isinstance(parent.command, click.Group):
        for name in parent.command.list_commands(parent):
            command = parent.command.commands[name]
            if not command.hidden:
                context = click.Context(command, parent, name)
                yield f".SS {context.command_path.partition(' ')[2]}"
                yield usage(context)
                yield from described(context)
                yield from commands_below(context)


def command_page(
    name: str, summary: str, group: click.Group, sections: dict[str, dict[str, str]]
) -> str:
    context = click.Context(group, info_name=name)
    body = [".SH SYNOPSIS", usage(context), ".SH DESCRIPTION", *described(context)]
    body += [entry("-h, --help", "Show help, also after any command.")]
    body += [".SH COMMANDS", *commands_below(context)]
    for title, entries in sections.items():
        body += [f".SH {title}", *(entry(*pair) for pair in entries.items())]
    return page(name, summary, body)


def settings_page(commented: str) -> str:
    introduction = (
        "/etc/nodeagent/agent.toml is a TOML file, read when the agent starts. No setting is "
        "required. Flags beat NODEAGENT_* variables, which beat the file. An unknown setting or a "
        "bad value is refused with its line. After a change run `systemctl restart nodeagent`, "
        "which stops no job. Each setting is shown with an example."
    )
    body = [".SH DESCRIPTION", escaped(introduction), ".SH SETTINGS"]
    for comment, example in re.findall(r"((?:^# .*\n)+)#(\w+ = .*)", commented, re.MULTILINE):
        body.append(entry(example, re.sub(r"(?m)^# ", "", comment)))
    return page("agent.toml", "settings of the nodeagent daemon", body)


def completion(shell: str, name: str, group: click.Group) -> str:
    kind = get_completion_class(shell)
    assert kind is not None
    completer = kind(group, {}, name, f"_{name.upper()}_COMPLETE")
    script = completer.source()
    if shell == "zsh" and "loadautofunc" not in script:
        # Before 8.1.4 click's script only registers itself, so the first Tab would do nothing.
        script += f'{completer.func_name} "$@"\n'
    return script


def main(folder: Path) -> None:
    files = {
        "nodeagent.8": command_page(
            "nodeagent", "cluster daemon for GPU hosts", daemon, _DAEMON_SECTIONS
        ),
        "nodeagentctl.1": command_page(
            "nodeagentctl", "run and watch work on a nodeagent cluster", control, _CONTROL_SECTIONS
        ),
        "agent.toml.5": settings_page(Path(__file__).with_name("agent.toml").read_text()),
    }
    for name, group in (("nodeagent", daemon), ("nodeagentctl", control)):
        for shell, pattern in _COMPLETIONS.items():
            files[f"{shell}/{pattern.format(name)}"] = completion(shell, name, group)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
