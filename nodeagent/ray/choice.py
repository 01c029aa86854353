"""Which of several Ray clusters a user means."""

from collections.abc import Sequence

from nodeagent.errors import Refusal
from nodeagent.model.launch import Owner
from nodeagent.ray.queries import Ray
from nodeagent.wording import listed


def chosen(rays: Sequence[Ray], name: str | None, caller: Owner, stopping_too: bool = False) -> Ray:
    """With no name: the only one, else the caller's own, else the one that names the caller."""
    there = [ray for ray in rays if ray.cluster or (stopping_too and ray.leaving)]
    if name is not None:
        choices = [[ray for ray in there if ray.name == name]]
    else:
        own = [ray for ray in there if is_owner(ray, caller)]
        choices = [there, own, own or [ray for ray in there if caller.name in ray.users]]
    for some in choices:
        if len(some) == 1:
            return some[0]
    names = listed(ray.name or "" for ray in there)
    if name is None and there:
        message = f"There are several Ray clusters here ({names}); pick one with --cluster NAME."
        raise Refusal("ambiguous_ray_cluster", message)
    if there:
        raise Refusal("no_ray_cluster", f"There is no Ray cluster {name} here, only {names}.")
    remedy = "start one with `nodeagentctl up` or `nodeagentctl apply`"
    raise Refusal("no_ray_cluster", f"There is no Ray cluster here; {remedy}.")


def is_owner(ray: Ray, caller: Owner) -> bool:
    """Admins share their clusters."""
    owner = ray.services[-1].owner
    return caller.admin if owner.admin else caller.name == owner.name
