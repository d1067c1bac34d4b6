"""The `nxd-generation` command. torch is imported only once a subcommand runs, so that --help is quick."""
