from server.cli import main

main(engine_module="tests.server.parrot.engine")
