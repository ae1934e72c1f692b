"""`python -m tierline`, which is the same as the `tierline` command."""

from tierline.channels.cli import main

main()
