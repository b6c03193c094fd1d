from tests.benchmarks.report.page import main

main()
