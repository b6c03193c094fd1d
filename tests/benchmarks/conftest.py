def pytest_addoption(parser):
    parser.addoption("--tiny", action="store_true", help="check the benchmarks at tiny sizes, without inductor")
