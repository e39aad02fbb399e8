"""The settings that the flags of `treadle serve` stand for."""

import os
from argparse import Namespace

from treadle.flags.errors import UsageError
from treadle.flags.loading import load_options
from treadle.server.settings import ReplicaSettings, ServerSettings
from treadle_multimodal import MediaPolicy
from treadle_types.load_options import parse_size


def settings_of(args: Namespace) -> ServerSettings:
    """Check the flags, and build the settings of one server."""
    if not all(key.strip() for key in args.keys):
        raise UsageError("the API key is empty")  # an unset shell variable must not open the server
    if not args.keys and os.environ.get("TREADLE_REQUIRE_API_KEY", "").lower() not in ("", "0", "false", "no", "off"):
        raise UsageError(  # the Docker image sets it, as it listens on every interface
            "this server needs an API key: set TREADLE_API_KEY, or TREADLE_REQUIRE_API_KEY=0 to let anyone use it"
        )
    if args.media_folder and not args.media_folder.is_dir():
        raise UsageError(f"--media-folder {args.media_folder} is not a folder")
    media = MediaPolicy(
        files=args.media_folder or False,
        private_hosts=frozenset(args.allow_host),
        max_bytes=args.max_body_mib << 20,
        max_pixels=int(args.max_megapixels * 1e6),
        max_pages=args.max_pages,
        max_seconds=args.max_audio_hours * 3600,
        max_items=args.max_media_items,
        max_item_tokens=args.max_media_tokens,
        timeout=args.download_timeout,
        decode_timeout=args.decode_timeout,
    )
    return ServerSettings(
        keys=[key.strip() for key in args.keys],
        host=args.host,
        origins=frozenset(origin.rstrip("/").lower() for origin in args.allow_origin),
        adapters={name: source or name for name, _, source in (given.partition("=") for given in args.adapter)},
        max_body=media.max_bytes,
        max_nesting=args.max_nesting,
        max_inputs=args.max_inputs,
        max_waiting=getattr(args, "max_waiting", ServerSettings().max_waiting),
        media=media,
        data_folder=args.data_folder or ServerSettings().data_folder,
        memory_budget=args.memory_budget and parse_size("--memory-budget", args.memory_budget),
        drain_seconds=args.drain_timeout,
        stuck_seconds=args.stuck_timeout,
        allow_profile=args.allow_profile,
        allow_sleep=args.allow_sleep,
    )


def replica_settings_of(args: Namespace) -> ReplicaSettings:
    """Check the flags, and build the settings of several servers on Ray Serve."""
    for name in ("data_folder", "media_folder"):  # Ray's processes have a working folder of their own
        if folder := getattr(args, name):
            setattr(args, name, folder.absolute())
    return ReplicaSettings(
        server=settings_of(args),
        models=args.models,
        load_options=load_options(args),
        log_level=args.log_level,
        min_replicas=args.replicas or 1,
        max_replicas=args.max_replicas or args.replicas or 1,
        cpus=args.replica_cpus,
        gpus=args.replica_gpus,
    )
