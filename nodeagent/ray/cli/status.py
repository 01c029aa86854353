"""Ray's line in `nodeagentctl status`."""

from nodeagent.ctl.screen import Json


def ray_line(ray: Json) -> str:
    head = f"head on {ray['head']}, dashboard at {ray['dashboard']}" if ray["head"] else "no head"
    workers = ray["workers"]
    return f"{ray['name']}: Ray workers {workers['ready']} of {workers['wanted']}; {head}"
