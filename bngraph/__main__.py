"""The `bngraph` program."""

import gc


def start() -> None:
    # Importing sympy makes many objects and no garbage. Searching them took a third of start-up.
    gc.disable()
    from bngraph.cli import main

    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    start()
