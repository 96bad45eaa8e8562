"""What the commands are built from. Each module of the package above is one command."""
