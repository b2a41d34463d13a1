"""The flags by which a replica's ranks find each other."""

from kvferry.planning.replica import Member, Replica, Wiring
from kvferry.planning.shape import Balancing
from kvferry_deploy.refs import Fact, Ref

LEADER = (Ref(Fact.LEADER_ADDRESS),)


def first_rank(replica: Replica, member: Member) -> Ref:
    return Ref(Fact.NODE_INDEX, times=replica.shape.ranks_per_node, plus=member.position)


def wire(replica: Replica, member: Member) -> Wiring:
    wiring = Wiring(flags={mode.value: None for mode in Balancing if mode.value})
    if replica.shape.nodes_per_rank > 1:
        port = _leader_port(replica, member, "master-port", wiring)
        wiring.flags |= {
            "nnodes": replica.shape.num_nodes,
            "node-rank": (Ref(Fact.NODE_INDEX),),
            "master-addr": LEADER,
            "master-port": port,
        }
    if replica.pool.dp > 1:
        _wire_data_parallel(replica, member, wiring)
    if not member.serves_http:
        wiring.flags |= {"headless": True, "api-server-count": None}
    return wiring


def _wire_data_parallel(replica: Replica, member: Member, wiring: Wiring) -> None:
    shape, flags = replica.shape, wiring.flags
    flags["data-parallel-address"] = LEADER
    flags["data-parallel-rpc-port"] = _leader_port(
        replica, member, "data-parallel-rpc-port", wiring
    )
    if shape.nodes_per_rank > 1:
        return  # vLLM derives the ranks from --node-rank.
    if shape.balancing is Balancing.EXTERNAL:
        flags["data-parallel-rank"] = (first_rank(replica, member),)
        return
    flags["data-parallel-size-local"] = shape.ranks_per_node
    if shape.balancing.value:
        flags[shape.balancing.value] = True
    # On a node with an HTTP server, a start rank of any value would turn on hybrid balancing.
    if shape.balancing.value or not member.serves_http:
        flags["data-parallel-start-rank"] = (first_rank(replica, member),)
    if shape.balancing is Balancing.MULTI_PORT:
        name = "data-parallel-supervisor-port"
        flags[name] = wiring.ports[name] = replica.port(name, asked=replica.pool.flags.get(name))


def _leader_port(replica: Replica, member: Member, flag: str, wiring: Wiring) -> int:
    port = replica.port(flag, asked=replica.pool.flags.get(flag))
    if member.node_index == member.position == 0:
        wiring.ports[flag] = port
    return port
