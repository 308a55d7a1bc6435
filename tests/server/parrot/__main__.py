import json
import os

from server import limits
from server.cli import main

vars(limits).update(json.loads(os.environ.get("PARROT_LIMITS", "{}")))  # so that tests need not wait for a timeout
main(engine_module="tests.server.parrot.engine")
