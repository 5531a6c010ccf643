"""`python -m carnet`, which is also how torchrun starts the command line."""

from carnet.cli import main

main()
