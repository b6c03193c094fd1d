CASES = {}
HEADLESS = ()  # types whose output is not a state
