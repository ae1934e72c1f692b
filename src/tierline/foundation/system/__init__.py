"""Operating system helpers: directories, paths, git, hosts, threads and optional extras."""
