"""A PostgreSQL server of our own, reached only through a socket in a temporary folder."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

PG_CTL = max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
MISSING = "PostgreSQL's server is not installed: apt install postgresql"


@contextmanager
def local_postgres():
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def pg_ctl(*arguments):
            command = [PG_CTL, "--silent", "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True)

        pg_ctl("init", "-o", "-U postgres -A trust -E UTF8 --no-locale --no-sync")
        pg_ctl("start", "-l", "log", "-o", f"-k {folder} -c listen_addresses='' -c fsync=off")
        try:
            yield f"host={folder} user=postgres"
        finally:
            pg_ctl("stop", "-m", "immediate")
