"""Compares OpenAI-compatible servers over HTTP, one server at a time. See docs/benchmarks.md."""

import argparse
import contextlib
import dataclasses
import json
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.client import Figures, ServerFailure, measure
from benchmarks.report import Results, render
from benchmarks.servers import Server, launch, resting_cost
from benchmarks.workloads import WARM_UP, Workload, build_workloads


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    names = list(build_workloads(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--tokenmill", action="append", nargs="?", const="", default=[], metavar="FLAGS", help="start it; repeatable")
    add("--url", action="append", default=[], help="a server that is already running; repeatable")
    add("--api-key", help="sent to the servers given by --url")
    add("--peers", nargs="+", default=[], metavar="NAME[:WORKLOAD,...]", help="started by --peer-script")
    add("--peer-script", type=Path, help="run as SCRIPT NAME MODEL to install, and with PORT added to serve")
    add("--workloads", nargs="+", choices=names, default=[name for name in names if name != "edit"])
    add("--rounds", type=int, default=1, help="interleave this many rounds and give medians")
    add("--limit", type=int, help="send only this many of each workload's chats, as a quick check")
    add("--seed", type=int, help="of the prompts; default 0, or the time with --url, whose cache outlives a run")
    add("--json", type=Path, help="save every round's figures here")
    add("--chart", type=Path, help="draw the rates beside the peers' in this SVG file")
    add("--limits", action="store_true", help="measure this CPU too, and give the best rate that it allows")
    args = parser.parse_args(argv)
    if args.peers and not (args.peer_script and shutil.which(args.peer_script.absolute())):
        parser.error("--peers needs --peer-script, the path of an executable file")
    if unknown := {name for peer in args.peers for name in peer.partition(":")[2].split(",")} - {"", *names}:
        parser.error(f"--peers names unknown workloads: {', '.join(sorted(unknown))}")
    if args.rounds < 1 or (args.limit is not None and args.limit < 1):
        parser.error("--rounds and --limit must be at least 1")
    if args.seed is None:
        args.seed = int(time.time()) if args.url else 0
    return args


def choose_servers(args: argparse.Namespace) -> list[Server]:
    serve = (str(Path(sysconfig.get_path("scripts"), "tokenmill")), "serve", args.model)
    servers = [
        Server(f"tokenmill {flags}".strip(), command=(*serve, *shlex.split(flags), "--port"))
        for flags in args.tokenmill or ([] if args.url or args.peers else [""])
    ]
    servers += [Server(url, url=url.rstrip("/").removesuffix("/v1")) for url in args.url]
    for name, _, only in (peer.partition(":") for peer in args.peers):
        command = (str(args.peer_script.absolute()), name, args.model)
        fit_for = tuple(filter(None, only.split(",")))
        servers.append(Server(name, command=command, ready_path="/v1/models", is_peer=True, only=fit_for))
    return list({server.name: server for server in servers}.values())


def visit(server: Server, workloads: dict[str, Workload], args: argparse.Namespace) -> dict[str, Figures | str]:
    """One server's round: start it, warm it, run each workload, stop it."""
    names = [name for name in workloads if name in (server.only or workloads)]
    api_key, started = args.api_key if server.url else None, time.perf_counter()
    with contextlib.ExitStack() as stack:
        try:
            url, process = (server.url, None) if server.url else stack.enter_context(launch(server))
            ready = time.perf_counter() - started
            measure(url, args.model, WARM_UP, api_key)
            entries: dict[str, Figures | str] = {"start": {"ready": ready, **resting_cost(process)} if process else {}}
        except ServerFailure as failure:
            return {"start": str(failure), **dict.fromkeys(names, "it did not start")}
        for name in names:
            print(f"{server.name}: {name}", file=sys.stderr)
            workload = dataclasses.replace(workloads[name], chats=workloads[name].chats[: args.limit])
            try:
                entries[name] = measure(url, args.model, workload, api_key)
            except ServerFailure as failure:
                entries[name] = str(failure)
    return entries


def add_limits(results: Results, workloads: dict[str, Workload], model: str) -> None:
    from benchmarks.limits import measure_machine  # brings torch and Numba, which a client does not need
    from model_runner.families import read_architecture
    from server.download import find_model

    machine, shapes = measure_machine(), read_architecture(str(find_model(model, None, with_weights=False)), None)
    print(f"This CPU reaches {machine}.\n")
    for entries in results.values():
        for name in workloads.keys() & entries.keys():
            for figures in entries[name]:
                if isinstance(figures, dict) and "rows" in figures:
                    figures["limit"] = machine.rate_limit(shapes, figures, workloads[name].concurrency)


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    servers = choose_servers(args)
    peers = [server for server in servers if server.is_peer]
    for peer in peers:
        subprocess.run(peer.command, stdout=sys.__stderr__)  # install now, off the clock; a failure shows at its start
    results: Results = {server.name: {} for server in servers}
    for number in range(args.rounds):
        workloads = {name: load for name, load in build_workloads(args.seed + number).items() if name in args.workloads}
        for server in servers[:: -1 if number % 2 else 1]:  # so that a drifting machine favours nobody
            for name, entry in visit(server, workloads, args).items():
                results[server.name].setdefault(name, []).append(entry)
    if args.limits:
        add_limits(results, workloads, args.model)
    units, peer_names = {name: str(load.counts) for name, load in workloads.items()}, [peer.name for peer in peers]
    print(render(results, units, peer_names))
    if args.chart:
        args.chart.write_text(draw(results, units, peer_names, f"{args.model}: higher is better"), encoding="utf-8")
    if args.json:
        saved = {"model": args.model, "seed": args.seed, "limit": args.limit, "results": results}
        args.json.write_text(json.dumps(saved, indent=1))
    return any(isinstance(entry, str) for loads in results.values() for rounds in loads.values() for entry in rounds)


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # unwind as on Ctrl-C, which stops the running server
    sys.exit(main())
