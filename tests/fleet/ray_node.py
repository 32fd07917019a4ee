"""One node of a Ray cluster on loopback, for as long as its standard input is open.

    python ray_node.py FOLDER [HEAD_ADDRESS]

It prints the cluster's address once it is up. `ray start` would also run the dashboard's process, which asks
cloud metadata services where it is, even with usage statistics and the dashboard off.
"""

import os
import sys

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, on any system, and no search for an outer address
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


def main(folder: str, head: str | None = None) -> None:
    os.environ.update(ENVIRONMENT)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    Node.start_api_server = lambda *_, **__: None
    settings = RayParams(
        gcs_address=head,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        object_store_memory=80 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        temp_dir=None if head else folder,
    )
    node = Node(settings, head=head is None, spawn_reaper=False)
    print(node.address, flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
