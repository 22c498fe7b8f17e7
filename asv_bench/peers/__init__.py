"""fastglm beside its fastest peer, over a grid of jobs and generated tables. Run `python -m peers --help`."""
