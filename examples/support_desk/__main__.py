"""Serves the support desk, on this machine only."""

from argparse import ArgumentParser
from pathlib import Path

import uvicorn

from .app import create_app

parser = ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--data", type=Path, default=Path("build/support-desk"), help="the folder for its two databases")
arguments = parser.parse_args()
uvicorn.run(create_app(arguments.data), host="127.0.0.1", port=arguments.port)
