"""`node`, `gpu`, `head` and `cap`."""

import contextlib
import time

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import Json, json_option, remark, say, show_json
from nodeagent.errors import Refusal
from nodeagent.wording import count, listed

CHECK_DRAIN_EVERY = 0.5
_ON_ITS_HOST = ("starting", "running", "stopping", "unknown")


@click.group()
def node() -> None:
    """Take a host out of service, and put it back."""


@node.command()
@click.argument("name", metavar="NODE")
@click.option("--now", is_flag=True, help="Also stop its jobs, which start again elsewhere.")
@click.option("--wait", is_flag=True, help="Return only when it is empty.")
@click.pass_obj
def drain(client: AgentConnection, name: str, now: bool, wait: bool) -> None:
    """Place nothing new on NODE, and move its services and the head away. Jobs run to their end."""
    client.post(route("nodes", name, "drain"), {"now": now})
    told = None
    while True:
        host = client.get(route("nodes", name))
        stuck = sum(problem["code"] == "task_stuck" for problem in host["problems"])
        if not ((tasks := host["tasks"] - stuck) and wait):
            break
        if tasks != told:
            remark(f"{name} still runs {count(tasks, 'task')}.")
            told = tasks
        time.sleep(CHECK_DRAIN_EVERY)
    rest = f"still runs {count(tasks, 'task')}" if tasks else "is empty"
    rest += f", apart from {count(stuck, 'stuck task')} that only a reboot may end" if stuck else ""
    say(f"{name} is draining, and {rest}.")


@node.command()
@click.argument("name", metavar="NODE")
@click.pass_obj
def resume(client: AgentConnection, name: str) -> None:
    """End NODE's draining and its rests, and have it forget faults that are not one GPU's."""
    answer = client.post(route("nodes", name, "resume"))
    say(f"{name} takes work again.")
    if not answer.get("answered", True):
        remark(f"{name} does not answer, so it has forgotten no fault; repeat this when it does.")
    for fault in answer.get("faults", ()):
        remark(f"A fault still stands: {fault['message'].rstrip('.')}.")


@node.command()
@click.argument("name", metavar="NODE")
@click.option("--force", is_flag=True, help="Even if it is up: nothing runs there any more.")
@click.pass_obj
def forget(client: AgentConnection, name: str, force: bool) -> None:
    """Give your word that NODE is off. Its tasks count as lost, and may start elsewhere."""
    client.post(route("nodes", name, "forget"), {"force": True} if force else None)
    say(f"{name} is forgotten.")


@click.group()
def gpu() -> None:
    """Take one GPU out of service, and put it back.

    GPU is an index or a UUID, as `status --gpus` shows them. A MIG instance's index is such as 0:1.
    """


def _host_and_gpu(_context: click.Context, _parameter: click.Parameter, text: str) -> list[str]:
    words = [word.strip() for word in text.split(":", 1)]
    if len(words) < 2 or not all(words):
        raise click.BadParameter(f"{text!r} must name a host and one of its GPUs, as in gpu-01:3.")
    return words


_gpu_argument = click.argument("which", metavar="HOST:GPU", callback=_host_and_gpu)


@gpu.command("drain")
@_gpu_argument
@click.option("--now", is_flag=True, help="Also stop its job, which starts again elsewhere.")
@click.option("--wait", is_flag=True, help="Return only when nothing runs on it.")
@click.option("--reason", metavar="TEXT", help="Why, for `status` to show.")
@json_option
@click.pass_obj
def drain_gpu(
    client: AgentConnection,
    which: list[str],
    now: bool,
    wait: bool,
    reason: str | None,
    as_json: bool,
) -> None:
    """Place nothing new on a GPU, and move a service off it. A job runs to its end."""
    name, typed = which
    target = route("nodes", name, "gpus", typed, "drain")
    answer, told = client.post(target, {"now": now, "reason": reason}), None
    while True:
        host = client.get(route("nodes", name))
        if not (wait and (running := _running_on(host, set(answer["uuids"])))):
            break
        if running != told:
            remark(f"{answer['title']} still runs job {listed(running)}.")
            told = running
        time.sleep(CHECK_DRAIN_EVERY)
    if as_json:
        return show_json(answer)
    gpus = _gpus_meant(host, answer)
    holders = [f"job {each['job']}" if each["job"] else each["foreign"] for each in gpus]
    held_by = listed(dict.fromkeys(filter(None, holders)))
    say(
        f"{_with_uuid(answer)} is drained, and {f'still held by {held_by}' if held_by else 'idle'}."
    )


@gpu.command("resume")
@_gpu_argument
@json_option
@click.pass_obj
def resume_gpu(client: AgentConnection, which: list[str], as_json: bool) -> None:
    """End a GPU's drain and its rests, and give your word that it has been reset or mended."""
    name, typed = which
    answer = client.post(route("nodes", name, "gpus", typed, "resume"))
    if as_json:
        return show_json(answer)
    host = client.get(route("nodes", name))
    gpus = _gpus_meant(host, answer)
    if not answer["answered"]:
        state = f"is not drained, but {name} does not answer, so it has forgotten no fault"
        state += "; repeat this when it does"
    elif faults := answer["faults"]:
        state = f"stays out of service, since a fault still stands: {faults[0]['message']}"
    elif not gpus:
        state = f"is not drained, and {name} does not list it"
    elif any(each["drained"] for each in gpus):
        state = "stays out of service, since its whole card is drained"
    elif host["draining"]:
        state = f"takes work again once `nodeagentctl node resume {name}` ends its host's drain"
    else:
        state = "takes work again"
    say(f"{_with_uuid(answer)} {state.rstrip('.')}.")


def _gpus_meant(host: Json, answer: Json) -> list[Json]:
    return [each for each in host["gpus"] if each["uuid"] in answer["uuids"]]


def _with_uuid(answer: Json) -> str:
    """An index may have passed to another card since the person last looked."""
    title, uuid = answer["title"], answer["gpu"]
    return str(title) if uuid in title else f"{title} ({uuid})"


def _running_on(host: Json, uuids: set[str]) -> list[str]:
    """Not a job whose process cannot be killed, which only a reboot would end."""
    return [
        job["id"]
        for job in host["jobs"]
        if any(t["state"] in _ON_ITS_HOST and uuids.intersection(t["gpus"]) for t in job["tasks"])
    ]


@click.group()
def head() -> None:
    """Choose the head."""


@head.command()
@click.argument("name", metavar="[NODE]", required=False)
@click.pass_obj
def move(client: AgentConnection, name: str | None) -> None:
    """Make NODE, or the best standby, the head. Head jobs are stopped in good order first."""
    answer = client.post(route("head", "move"), {"node": name})
    say(f"{answer['name']} is head (epoch {answer['epoch']}).")


@click.command()
@click.argument("words", metavar="[USER] GPUS|none", nargs=-1, required=True)
@click.pass_obj
def cap(client: AgentConnection, words: tuple[str, ...]) -> None:
    """Limit the GPUs that USER may hold at once. With no USER, set the limit for everyone else."""
    *user, limit = words
    if len(user) > 1:
        raise click.UsageError("Give at most one user.")
    if not (limit.isdecimal() or limit.lower() == "none"):
        raise Refusal(
            "bad_request",
            f"GPUS must be a number or none, as in `cap alice 8`, not {limit!r}; "
            "`nodeagentctl status` shows the caps.",
        )
    body = {"owner": user[0] if user else None, "gpus": None if limit.lower() == "none" else limit}
    gpus = client.post(route("caps"), body)["gpus"]
    if user and gpus is not None and not user[0].isdecimal():
        # The cap is set, whether or not the agent can say.
        with contextlib.suppress(Refusal):
            if not (found := client.get(route("users", user[0])))["exists"]:
                host = found["node"] if client.is_remote else "this host"
                remark(f"Warning: {host} has no user named {user[0]}.")
    who = user[0] if user else "Each owner without a cap of their own"
    lifted = f"{who} has no cap of their own." if user else "There is no general cap."
    say(lifted if gpus is None else f"{who} may hold {count(gpus, 'GPU')}.")
