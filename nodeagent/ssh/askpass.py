"""Answering the questions of many `ssh` processes, so that a person is asked each only once.

`ssh` runs SCRIPT as its SSH_ASKPASS, and the script talks to us through two named pipes. So a
passphrase is never in a file, in the environment or on a command line.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import Protocol

PASSPHRASE_TRIES = 3

# SSH_ASKPASS_PROMPT marks a notice or a request for consent, for which no answer would mean yes.
SCRIPT = """#!/bin/sh
[ -z "$SSH_ASKPASS_PROMPT" ] || exit 1
exec 3<>"$NODEAGENT_ASKPASS/answer"
printf '%s %s' "$PPID" "$1" >"$NODEAGENT_ASKPASS/question"
IFS= read -r answer <&3
printf '%s\\n' "$answer"
"""
_HOST_KEY = re.compile(r"authenticity of host '([^ ']+).*?(\S+) key fingerprint is:? (\S+)", re.S)
_PASSPHRASE = re.compile(r"Enter passphrase for key '(.*)'")


class Prompter(Protocol):
    """The person who runs the command."""

    can_ask: bool

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Held around each question, by one thread at a time."""

    def ask(self, *lines: str, secret: bool = False) -> str: ...

    def remark(self, text: str) -> None: ...


class Answers:
    """What the person has said so far, for all hosts."""

    def __init__(self, prompter: Prompter, accept_new_hosts: bool) -> None:
        self.prompter, self.accept_new_hosts = prompter, accept_new_hosts
        self._trusted: dict[tuple[str, str], bool] = {}
        self._passphrases: dict[str, list[str]] = {}

    def trusts(self, host: str, key: str, may_ask: bool) -> bool:
        if may_ask and not self.accept_new_hosts:
            with self.prompter.turn():
                while not self.accept_new_hosts and (host, key) not in self._trusted:
                    answer = self.prompter.ask(
                        f"{host} is not known yet. Its host key is {key}.",
                        "Trust it? Type yes, no, or all for every new host: ",
                    )
                    answer = answer.strip().lower()
                    self.accept_new_hosts = answer == "all"
                    if answer in ("yes", "no", "n", ""):
                        self._trusted[host, key] = answer == "yes"
        return self._trusted.get((host, key), self.accept_new_hosts)

    def passphrase(self, path: str, wrong: str | None, may_ask: bool) -> str:
        """The latest for this key, unless that has proved wrong. Empty to do without the key."""
        typed = self._passphrases.setdefault(path, [])
        seen = len(typed)
        if may_ask and typed[-1:] in ([], [wrong]) and seen < PASSPHRASE_TRIES:
            with self.prompter.turn():
                if len(typed) == seen:  # Or else it was asked while we waited for the turn.
                    typed.append(self.prompter.ask(f"Passphrase for {path}: ", secret=True))
        return typed[-1] if typed else ""


class Askpass:
    """Our end of the pipes of one `ssh`, and of any that its proxy command starts."""

    def __init__(self, folder: Path, answers: Answers, may_ask: bool, may_unlock: bool) -> None:
        """Without `may_unlock`, only passphrases that were typed before are given."""
        self.locked_keys: list[str] = []
        """Those that got no passphrase, or used up their tries."""
        self._folder, self._answers = folder, answers
        self._may_ask, self._may_unlock = may_ask, may_ask and may_unlock
        self._given: dict[tuple[str, str], list[str]] = {}
        os.mkfifo(folder / "question")
        os.mkfifo(folder / "answer")
        self._questions = os.open(folder / "question", os.O_RDWR | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._questions)

    def answer_one(self) -> bool:
        """Whether there was a question. It waits for the person, if they have to be asked."""
        try:
            pid, _, question = os.fsdecode(os.read(self._questions, 65536)).partition(" ")
        except BlockingIOError:
            return False
        answer = self._answer(pid, question)
        # Opened to read as well, so that it does not wait for a script that has been killed.
        with open(self._folder / "answer", "r+b", buffering=0) as pipe:
            pipe.write(os.fsencode(answer) + b"\n")
        return True

    def _answer(self, pid: str, question: str) -> str:
        if found := _HOST_KEY.search(question):
            key = f"{found[2]} {found[3].rstrip('.')}"
            return "yes" if self._answers.trusts(found[1], key, self._may_ask) else "no"
        if found := _PASSPHRASE.match(question):
            # A process asks again only if the last answer was wrong.
            path, given = found[1], self._given.setdefault((pid, found[1]), [])
            answer = self._answers.passphrase(path, given[-1] if given else None, self._may_unlock)
            given.append(answer)
            if not answer or len(given) == PASSPHRASE_TRIES:
                self.locked_keys.append(path)
            return answer
        if not self._may_ask:
            return ""
        with self._answers.prompter.turn():  # Such as the PIN of a security key.
            return self._answers.prompter.ask(*question.splitlines(), secret=True)
