"""Selection of the Weights & Biases mode and run. This is the only module that imports wandb."""

import logging
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from cpc_audio.config import WandbMode
from cpc_audio.errors import ConfigError
from cpc_audio.runs.directory import RunDirectory

logger = logging.getLogger(__name__)

DEFAULT_PROJECT = "cpc-audio"
CONNECT_TIMEOUT_SECONDS = 20.0
STALL_TIMEOUT_SECONDS = 30.0
"""How long `poll_uploads` waits for an upload that makes no progress."""
FINISH_TIMEOUT_SECONDS = 60.0
"""After this, `Run.finish` aborts all uploads, including those that are making progress."""
_POLL_INTERVAL_SECONDS = 0.5


def resolve_mode(mode: WandbMode) -> WandbMode:
    """Return the effective mode: "online", "offline" or "disabled".

    "auto" follows the caller's active run, then `WANDB_MODE`, and is otherwise online if the user
    is logged in.

    Raises:
        ConfigError: `mode` is invalid, or is "online" and that is unavailable.
    """
    if mode not in get_args(WandbMode):
        raise ConfigError(f"--wandb must be one of {', '.join(get_args(WandbMode))}, not '{mode}'.")
    if mode in ("offline", "disabled"):
        return mode
    if mode == "auto" and "wandb" not in sys.modules and os.getenv("WANDB_MODE") == "disabled":
        return "disabled"  # wandb is slow to import, and a GPU image may lack it
    import wandb

    if wandb.run:
        active_mode: WandbMode = "offline" if wandb.run.offline else "online"
        active_mode = "disabled" if wandb.run.disabled else active_mode
        if mode == "online" != active_mode:
            raise ConfigError(f"--wandb is online, but the active W&B run is {active_mode}.")
        return active_mode
    try:
        configured_mode = wandb.setup().settings.mode
        if mode == "auto" and configured_mode in ("offline", "disabled"):
            return configured_mode
        if configured_mode != "disabled" and _is_logged_in():
            return "online"
    except Exception as error:  # The API key is malformed, or the service cannot start.
        logger.warning(f"Weights & Biases cannot use your login: {error}")
    if mode == "online":
        raise ConfigError(
            "--wandb online requires a login. Run `wandb login` or set WANDB_API_KEY, and unset "
            "WANDB_MODE; or use --wandb offline."
        )
    return "offline"


def _is_logged_in() -> bool:
    import wandb

    settings = wandb.setup().settings
    # Unless `silent` is set, `login` blocks on a request for the user name.
    was_silent, settings.silent = settings.silent, True
    try:
        return wandb.login(prompt=False, verify=False)
    finally:
        settings.silent = was_silent


def import_wandb() -> None:
    """Import wandb on this thread. On the tracker's thread, the import would slow training."""
    import wandb  # noqa: F401


def get_active_run() -> Any:
    """Return the run of the caller's `wandb.init()` or of a sweep trial, or None."""
    return getattr(sys.modules.get("wandb"), "run", None)


def get_host_run(mode: WandbMode) -> dict[str, str | None] | None:
    """Return the `id`, `project` and `entity` of the external W&B run to log to, or None.

    That is the caller's active run or the current sweep trial, if `mode` permits it.
    """
    if mode == "disabled":
        return None
    if active := get_active_run():
        if active.disabled or (mode == "offline" and not active.offline):
            return None
        return {"id": active.id, "project": active.project or None, "entity": active.entity or None}
    import wandb

    settings = wandb.setup().settings
    if not settings.sweep_id:
        return None
    return {"id": settings.run_id, "project": settings.project, "entity": settings.entity}


def connect(
    run: RunDirectory, config: dict[str, Any], mode: WandbMode, *, is_only_tracker: bool
) -> Any:
    """Return the W&B run for `run`, falling back from online to offline to None.

    Args:
        run: Run directory, which receives the client's files.
        config: Content of its config.json.
        mode: Mode to try first.
        is_only_tracker: Whether no other tracker is open, so that W&B may be restarted.
    """
    import wandb

    while mode != "disabled":
        try:
            return _open_run(run, config, mode)
        except Exception as error:
            mode = "offline" if mode == "online" else "disabled"
            cause = str(error).partition("\n")[0]
            logger.warning(f"Weights & Biases did not start ({cause}). It is now {mode}.")
        # The service reserves the id of a failed run until `teardown`, which ends all runs.
        if wandb.run is None and is_only_tracker:
            with suppress(SystemExit):  # Raised if the service has crashed.
                wandb.teardown(1)
    return None


def _open_run(run: RunDirectory, config: dict[str, Any], mode: WandbMode) -> Any:
    import wandb
    from wandb.analytics.opentelemetry import opentelemetry_proxy

    settings, host_run = wandb.setup().settings, get_host_run(mode)
    if host_run and wandb.run:
        client = wandb.run
        client.config.setdefaults(config)
    elif settings.sweep_id and not host_run:
        return None  # W&B would give this run the id of the sweep trial.
    else:
        if host_run:
            options: dict[str, Any] = {"config": config}
        elif previous_host := config.get("wandb_run"):
            options = {key: previous_host.get(key) for key in ("id", "project", "entity")}
        else:
            options = {
                "id": config["run_id"],
                "project": settings.project or DEFAULT_PROJECT,
                "name": settings.run_name or run.path.resolve().name,
                "config": config,
            }
        if mode != "online":  # The client's usage telemetry ignores the mode of a single run.
            opentelemetry_proxy.disable()
        client = wandb.init(
            **options,
            resume="allow",
            dir=run.path,
            reinit="default" if host_run else "create_new",
            settings=wandb.Settings(
                mode="online" if mode == "online" else "offline",
                console="off",
                silent=True,
                git_remote="",  # wandb would store a token that is the user name of the URL.
                init_timeout=CONNECT_TIMEOUT_SECONDS,
                finish_timeout=FINISH_TIMEOUT_SECONDS,
            ),
        )
        if mode == "online":
            logger.info(f"Weights & Biases: {client.url}")
        else:
            command = f"wandb sync {run.path}/wandb/offline-run-*"
            logger.info(f"Weights & Biases is offline. To upload: {command}")
    # W&B drops rows whose built-in step decreases, as it does after a resume, so use our `step`.
    client.define_metric("step")
    for pattern in ("train/*", "valid/*"):
        client.define_metric(pattern, step_metric="step")
    return client


def log_model(client: Any, weights: Path) -> None:
    """Log the file `weights` to the W&B run `client`: as an artifact, or offline as a run file.

    An artifact refers to its files by absolute paths, which are invalid if `wandb sync` runs on
    another machine. Run files are relative to the W&B run's directory.
    """
    if client.offline:
        path = shutil.copy(weights, client.dir)
        client.save(path, base_path=client.dir, policy="now", glob=False)
    else:
        client.log_artifact(weights, f"model-{client.id}", "model")


def log_table(client: Any, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Log `rows`, which have equal keys, to the W&B run `client` as the table `name`."""
    import wandb

    client.log({name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows])})


def log_pictures(client: Any, name: str, pngs: Mapping[str, bytes]) -> None:
    """Log each PNG in `pngs` to the W&B run `client` as the image `name`/KEY."""
    import wandb

    with tempfile.TemporaryDirectory() as directory:
        images = {}
        for index, (key, png) in enumerate(pngs.items()):
            path = Path(directory, f"{index}.png")
            path.write_bytes(png)
            # wandb uses the key in a file name.
            images[name + "/" + re.sub(r"[^\w-]", "_", key)] = wandb.Image(str(path))
        client.log(images)


def poll_uploads(client: Any) -> Iterator[int]:
    """Yield the uploaded byte count of `client` as it grows, until uploads finish or stall."""
    max_byte_count, idle_count, progress_time = 0, 0, time.monotonic()
    # Two idle polls are required, because the service starts an upload asynchronously.
    while idle_count < 2 and time.monotonic() - progress_time < STALL_TIMEOUT_SECONDS:
        time.sleep(_POLL_INTERVAL_SECONDS)
        # wandb has no public progress API, and `Artifact.wait` cancels itself on a timeout.
        result = client._interface.deliver_poll_exit().wait_or(timeout=STALL_TIMEOUT_SECONDS)
        status = result.response.poll_exit_response
        idle_count = 0 if status.operation_stats.operations else idle_count + 1
        if status.pusher_stats.uploaded_bytes > max_byte_count:  # A retry is not progress.
            max_byte_count, progress_time = status.pusher_stats.uploaded_bytes, time.monotonic()
            yield max_byte_count
