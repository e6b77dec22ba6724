"""A standalone Spark master with two single-core workers, on loopback."""

from contextlib import ExitStack, contextmanager

from storage_fixtures import SPARK_CLASS, find_free_ports, run_server


@contextmanager
def run_standalone_cluster(directory):
    """Yield the master's URL. Logs and work directories go to `directory`."""
    environment = {
        "SPARK_HOME": str(SPARK_CLASS.parents[1]),
        "PYTHONPATH": "",
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    }
    with ExitStack() as stack:

        def start_daemon(class_name, host, log_name, *arguments):
            port, ui_port = find_free_ports(2)
            command = [SPARK_CLASS, f"org.apache.spark.deploy.{class_name}", "--host", host]
            command += ["--port", port, "--webui-port", ui_port, *arguments]
            stack.enter_context(run_server(command, port, directory / log_name, **environment))
            return port

        master_port = start_daemon("master.Master", "127.0.0.1", "master.log")
        url = f"spark://127.0.0.1:{master_port}"
        # Spark runs a speculative attempt only on a different host.
        for host in ("127.0.0.1", "localhost"):
            arguments = ["--cores", 1, "--work-dir", directory / f"work-{host}", url]
            start_daemon("worker.Worker", host, f"{host}.log", *arguments)
        yield url
