"""Ray's line in `nodeagentctl status`."""

from nodeagent.ctl.screen import Json


def ray_line(ray: Json) -> str:
    head = f"head on {ray['head']}, dashboard at {ray['dashboard']}" if ray["head"] else "no head"
    workers = ray["workers"]
    whose = f" ({ray['owner']}'s)" if ray.get("owner") else ""
    return f"{ray['name']}{whose}: Ray workers {workers['ready']} of {workers['wanted']}; {head}"
