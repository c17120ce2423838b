lanner_test(cache lanner_cache)
