"""PostGIS, on a PostgreSQL server of the benchmark's own that listens only on a socket in a private folder."""

import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers.ordering import spatial_order
from benchmarks.peers.servers import private_server
from benchmarks.rows import Skipped
from benchmarks.timing import Contender
from kdstore.results import Array

# Debian's packages put each version's programs and extensions under these.
PROGRAMS, SHARED = Path("/usr/lib/postgresql"), Path("/usr/share/postgresql")
USER = "bench"
# With no TCP, this only names the socket's file.
PORT = 5432
SETTINGS = {
    "listen_addresses": "",
    "port": PORT,
    "shared_buffers": "1GB",
    "maintenance_work_mem": "512MB",
    "random_page_cost": 1,
    "plan_cache_mode": "force_generic_plan",
    "jit": "off",
    "autovacuum": "off",
    "fsync": "off",
}


class Way(NamedTuple):
    """How a table keeps its places, indexes them, and orders them by distance."""

    place: str
    index: str
    distance: str


GEOGRAPHY = "ST_MakePoint({lon}, {lat})::geography"
UNIT_VECTOR = "ST_MakePoint(cosd({lat}) * cosd({lon}), cosd({lat}) * sind({lon}), sind({lat}))"
# No index knows the bound. One that holds the population can pass over whole subtrees, as kdstore does.
WAYS = {
    "PostGIS": Way(GEOGRAPHY, "place", "<->"),
    "PostGIS with a two-column index": Way(GEOGRAPHY, "place, population", "<->"),
    "PostGIS with a two-column index of unit vectors": Way(
        UNIT_VECTOR, "place gist_geometry_ops_nd, population", "<<->>"
    ),
}


def find_programs() -> Path:
    """Return the programs' folder of the newest PostgreSQL that has PostGIS."""
    versions = [path.parents[1].name for path in SHARED.glob("*/extension/postgis.control")]
    if not (usable := [version for version in versions if (PROGRAMS / version / "bin/postgres").exists()]):
        raise Skipped("needs PostgreSQL with PostGIS: apt install postgresql postgresql-postgis")
    return PROGRAMS / max(usable, key=float) / "bin"


@contextmanager
def server() -> Iterator[Any]:
    """Start a new server, and yield a connection to it. Afterwards it is stopped, and its files are removed."""
    programs = find_programs()
    import psycopg

    with private_server("PostgreSQL") as own:
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(own.folder, nobody.pw_uid, nobody.pw_gid)
            own.options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        own.prepare([programs / "initdb", "-D", "data", "-U", USER, "-E", "UTF8", "--auth=trust", "--no-sync"])
        settings = [f"--{name}={value}" for name, value in (SETTINGS | {"unix_socket_directories": own.folder}).items()]
        # The empty address keeps PGHOSTADDR from leading to another server.
        address = {"host": own.folder, "hostaddr": "", "port": PORT}
        connect = partial(psycopg.connect, **address, user=USER, dbname="postgres", autocommit=True)
        with own.running([programs / "postgres", "-D", "data", *settings], connect, psycopg.OperationalError) as made:
            yield made


def versions(connection: Any) -> str:
    library = connection.execute("SELECT postgis_lib_version()").fetchone()[0]
    return f"PostGIS {library} on PostgreSQL {connection.info.parameter_status('server_version').split()[0]}"


def nearest_city(
    connection: Any, degrees: Array, populations: Array, queries: Array, least: int
) -> dict[str, Contender]:
    """Return each way to find the row of the nearest place with a population of at least `least`."""
    connection.execute("CREATE EXTENSION postgis; CREATE EXTENSION btree_gist")
    connection.execute("CREATE TABLE given (id int, lat float8, lon float8, population int)")
    with connection.cursor().copy("COPY given FROM STDIN") as copy:
        # Neighbours that are written together share pages.
        for id in spatial_order(degrees).tolist():
            copy.write_row((id, *degrees[id].tolist(), int(populations[id])))

    def contender(table: str, way: Way) -> Contender:
        place, query = way.place.format(lat="lat", lon="lon"), way.place.format(lat="$1", lon="$2")
        for statement in (
            f"CREATE TABLE {table} AS SELECT id, {place} AS place, population FROM given",
            f"CREATE INDEX ON {table} USING gist ({way.index})",
            f"VACUUM ANALYZE {table}",
            f"PREPARE {table} (float8, float8, int) AS"
            f" SELECT id FROM {table} WHERE population >= $3 ORDER BY place {way.distance} {query} LIMIT 1",
        ):
            connection.execute(statement)
        # libpq's own call spares PostGIS the cost of a cursor in Python.
        execute, name, bound = connection.pgconn.exec_prepared, table.encode(), b"%d" % least

        def ask(x: list[float]) -> int:
            return int(execute(name, (b"%r" % x[0], b"%r" % x[1], bound)).get_value(0, 0))

        return Contender(ask, (queries.tolist(),), iter, single=(ask, int), rival=True)

    return {name: contender(f"cities_{number}", way) for number, (name, way) in enumerate(WAYS.items())}
