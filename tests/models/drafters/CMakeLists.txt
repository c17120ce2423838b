lanner_driver(draft lanner_engine)
