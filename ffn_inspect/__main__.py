from ffn_inspect.cli.app import run

run()
