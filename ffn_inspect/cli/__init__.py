"""The command line. Each command is a module with a `command` function, imported only when it is called."""
