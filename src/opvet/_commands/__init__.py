"""One file or folder for each command, with its stages and its budget. `_cli` parses and prints for them."""
