"""Answering the questions of many `ssh` processes, so that a person is asked each only once.

`ssh` runs SCRIPT as its SSH_ASKPASS, and the script talks to us through two named pipes. So a
passphrase is never in a file, in the environment or on a command line.
"""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path
from typing import Protocol

# SSH_ASKPASS_PROMPT marks a notice or a request for consent, for which no answer would mean yes.
SCRIPT = """#!/bin/sh
[ -z "$SSH_ASKPASS_PROMPT" ] || exit 1
exec 3<>"$NODEAGENT_ASKPASS/answer"
printf '%s %s' "$PPID" "$1" >"$NODEAGENT_ASKPASS/question"
IFS= read -r answer <&3
printf '%s\\n' "$answer"
"""
_HOST_KEY = re.compile(r"The authenticity of host .*?key fingerprint is:? \S+", re.S)


class Prompter(Protocol):
    """The person who runs the command."""

    @property
    def can_ask(self) -> bool: ...

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Held around each question, by one thread at a time."""

    def ask(self, *lines: str, secret: bool = False) -> str: ...

    def remark(self, text: str) -> None: ...


class Answers:
    """What the person has said so far, for all hosts."""

    def __init__(self, prompter: Prompter, accept_new_hosts: bool) -> None:
        self.prompter, self.accept_new_hosts = prompter, accept_new_hosts
        self._trusted: dict[str, str] = {}
        self._passphrases: dict[tuple[str, int], str] = {}

    def to(self, question: str, attempt: int) -> str:
        """`attempt` counts how often one `ssh` has asked this, and so got a wrong answer."""
        with self.prompter.turn():
            if found := _HOST_KEY.search(question):
                return self._trust(found[0])
            if not question.startswith("Enter passphrase for key"):
                # Such as a security key's PIN. Repeating a wrong one would lock the key.
                return self.prompter.ask(*question.splitlines(), secret=True)
            if (question, attempt) not in self._passphrases:
                self._passphrases[question, attempt] = self.prompter.ask(question, secret=True)
            return self._passphrases[question, attempt]

    def _trust(self, host_and_key: str) -> str:
        while not self.accept_new_hosts and host_and_key not in self._trusted:
            choice = "Trust it? Type yes, no, or all for every new host: "
            answer = self.prompter.ask(*host_and_key.splitlines(), choice).strip().lower()
            self.accept_new_hosts = answer == "all"
            if answer in ("yes", "no", "n", ""):
                self._trusted[host_and_key] = "yes" if answer == "yes" else "no"
        return self._trusted.get(host_and_key, "yes")


class Askpass:
    """Our end of the pipes of one `ssh`, and of any that its proxy command starts."""

    def __init__(self, folder: Path, answers: Answers, may_ask: bool) -> None:
        self.unanswered: list[str] = []
        self._folder, self._answers, self._may_ask = folder, answers, may_ask
        self._attempts: Counter[tuple[str, str]] = Counter()
        (script := folder / "askpass").write_text(SCRIPT)
        script.chmod(0o700)
        self.environment = os.environ | {
            "SSH_ASKPASS": str(script),
            "SSH_ASKPASS_REQUIRE": "force",
            "NODEAGENT_ASKPASS": str(folder),
        }
        """For `ssh`."""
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
        self._attempts[pid, question] += 1
        if self._may_ask:
            answer = self._answers.to(question, self._attempts[pid, question])
        elif self._answers.accept_new_hosts and _HOST_KEY.search(question):
            answer = "yes"  # To a proxy command's `ssh`, which our options do not reach.
        else:
            answer = ""
            self.unanswered.append(question)
        # Opened to read as well, so that it does not wait for a script that has been killed.
        with open(self._folder / "answer", "r+b", buffering=0) as pipe:
            pipe.write(os.fsencode(answer) + b"\n")
        return True
