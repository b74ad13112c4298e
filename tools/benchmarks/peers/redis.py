"""Redis, on a server of the benchmark's own that syncs every write, and a fleet in it."""

import datetime
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.fleet import FIELDS, LEAST_SEATS, Fleet, K, Update
from benchmarks.peers.servers import private_server
from benchmarks.rows import Skipped

NAME = "Redis"
KEY = "fleet"
# Snapshots and rewrites of the log are off, since they would only slow it.
SETTINGS = {"port": 0, "appendonly": "yes", "appendfsync": "always", "save": "", "auto-aof-rewrite-percentage": 0}
PIPELINES = (100, 300, 1000, 3000, 10_000)
# GEOSEARCH has no filter, and needs a radius. As a script, the search takes one round trip, so it waits for one sync.
NEAREST = f"""
local radius, found = tonumber(ARGV[3]), {{}}
while #found < {K} and radius < 4e7 do
    found = {{}}
    local near = redis.call('GEOSEARCH', KEYS[1], 'FROMLONLAT', ARGV[2], ARGV[1], 'BYRADIUS', radius, 'm', 'ASC')
    for _, id in ipairs(near) do
        local fields = redis.call('HMGET', id, 'free', 'seats')
        if fields[1] == '1' and tonumber(fields[2]) >= {LEAST_SEATS} then found[#found + 1] = id end
        if #found == {K} then break end
    end
    radius = radius * 2
end
return found
"""


@contextmanager
def server(data: Path) -> Iterator[str]:
    """Start a new server that keeps its log in `data`, and yield the path of its socket. Afterwards it is stopped."""
    if (program := shutil.which("redis-server")) is None:
        raise Skipped("needs Redis: apt install redis-server")
    import redis

    with private_server(NAME) as own:
        socket = f"{own.folder}/socket"
        settings = SETTINGS | {"unixsocket": socket, "dir": data.resolve()}
        command = [program, *(word for name, value in settings.items() for word in (f"--{name}", str(value)))]
        with own.running(command, partial(connect, socket), redis.ConnectionError):
            yield socket


def connect(socket: str) -> Any:
    """Return a client with a connection of its own, which spares each command the pool."""
    import redis

    return redis.Redis(
        unix_socket_path=socket, protocol=2, single_connection_client=True, decode_responses=True, retry=None
    )


def versions(client: Any) -> str:
    return f"Redis {client.info('server')['redis_version']}, redis-py {version('redis')}, hiredis {version('hiredis')}"


def move(client: Any, update: Update) -> None:
    """Send an update to a client or a pipeline. `execute_command` is quicker than the named methods."""
    id, (lat, lon), fields = update
    client.execute_command("GEOADD", KEY, lon, lat, id)
    if fields:
        free, seats, seen = fields.values()
        client.execute_command("HSET", id, "free", int(free), "seats", seats, "seen", seen.isoformat())


def move_all(client: Any, updates: list[Update], size: int = max(PIPELINES)) -> None:
    """Send updates in pipelines of `size`."""
    pipeline = client.pipeline(transaction=False)
    for start in range(0, len(updates), size):
        for update in updates[start : start + size]:
            move(pipeline, update)
        pipeline.execute()


def searcher(socket: str, radius: float) -> Callable[[list[float]], list[str]]:
    """Return the filtered search, which starts at `radius` metres and doubles that until it has found enough."""
    client = connect(socket)
    digest = client.script_load(NEAREST)
    return lambda query: client.execute_command("EVALSHA", digest, 1, KEY, *query, radius)


def require_state(client: Any, fleet: Fleet) -> None:
    points, fields = [(lat, lon) for lon, lat in client.geopos(KEY, *fleet.state)], None
    if fleet.has_fields:
        pipeline = client.pipeline(transaction=False)
        for id in fleet.state:
            pipeline.hmget(id, list(FIELDS))
        fields = [
            {"free": free == "1", "seats": int(seats), "seen": datetime.datetime.fromisoformat(seen)}
            for free, seats, seen in pipeline.execute()
        ]
    fleet.require_state(NAME, client.zcard(KEY), points, fields)
