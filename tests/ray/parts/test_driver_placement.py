import asyncio
import socket

from nodeagent.ray.parts.inside.nodeagent_driver_placement import answering, preferred_nodes


def node(ip, *, head=False, standby=False):
    return {
        "NodeManagerAddress": ip,
        "Resources": {"node:__internal_head__": 1} if head else {},
        "Labels": {"nodeagent-standby": "true"} if standby else {},
    }


HEAD, BESIDE_HEAD = node("a", head=True), node("a", standby=True)
STANDBY, PLAIN = node("b", standby=True), node("c")


def test_a_driver_goes_as_far_from_the_head_as_there_is_a_worker():
    nodes = [HEAD, BESIDE_HEAD, STANDBY, PLAIN]
    chosen = [preferred_nodes(nodes[:count], "a", {"num_cpus": 0}) for count in (4, 3, 2, 1)]
    assert chosen == [[PLAIN], [STANDBY], [BESIDE_HEAD], []]


def test_one_that_needs_room_may_have_a_standbys():
    nodes = [HEAD, BESIDE_HEAD, STANDBY, PLAIN]
    assert preferred_nodes(nodes, "a", {"num_cpus": 1}) == [STANDBY, PLAIN]


def test_a_node_that_ray_still_counts_is_passed_over_if_it_does_not_answer():
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nodes = [
            node("127.0.0.1") | {"Alive": alive, "NodeManagerPort": it.getsockname()[1]}
            for alive, it in ((True, closed), (True, listening), (False, listening))
        ]
        assert asyncio.run(answering(nodes)) == [nodes[1]]
