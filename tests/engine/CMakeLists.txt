lanner_test(engine lanner_engine)
