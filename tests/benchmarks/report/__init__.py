"""Turn the suite's JSON results into the tables and charts of docs/performance.md."""
