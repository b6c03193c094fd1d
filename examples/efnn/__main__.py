from examples.common.cli import launch
from examples.efnn.command import main

if __name__ == "__main__":
    launch(main)
