from examples.common.cli import launch
from examples.qpin.command import main

if __name__ == "__main__":
    launch(main)
